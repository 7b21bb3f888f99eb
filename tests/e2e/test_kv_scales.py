"""A lane with scales. The scripted engine reads each file of its checkpoint, so a dangling link fails its boot."""

import shutil

from seatrial.base import paths
from seatrial.models import hub
from seatrial.models.checkpoint import Checkpoint
from tests.support.box import compose_as_a_drill, failed
from tests.support.checkpoints import checkpoint, scales_for


def lanes(box, scales, script=None, model="./model"):
    (box.folder / "scales").mkdir(exist_ok=True)
    (box.folder / "scales" / "kv_scales.json").write_text(scales.model_dump_json())
    keys = {"engine": "vllm", "model": model, "kv_scales": "./scales", "memory_fraction": 0.01}
    return {"chat": box.fake_lane(script, **keys)}


@compose_as_a_drill
def test_the_overlay_is_served_and_a_rollback_needs_neither_it_nor_the_file(either_box, monkeypatch):
    box = either_box
    monkeypatch.setenv("SEATRIAL_CACHE", str(box.folder / "cache"))
    model = checkpoint(box.folder / "model")
    first = box.roll_out(lanes(box, scales_for(model)))
    assert "chat.kv_scales" in [check["name"] for check in first["checks"]]

    warned = box.roll_out(lanes(box, scales_for(model, 2), {"log": "Using KV cache scaling factor 1.0 for"}), code=1)
    assert "did not load the scales" in failed(warned)["chat.kv_scales"]
    assert warned["live"] == first["release"]

    box.roll_out(lanes(box, scales_for(model, 3)))
    shutil.rmtree(box.folder / "scales")
    shutil.rmtree(paths.cache() / "overlays")
    assert "chat.kv_scales" in failed(box.run("accept", code=1))
    assert box.run("rollback")["live"] == first["release"]


def test_a_repositorys_links_resolve_in_the_container(compose_box, real_model):
    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    scales = scales_for(Checkpoint(repo, hub.fetch_snapshot(repo, None)))
    compose_box.roll_out(lanes(compose_box, scales, model=repo))
    assert "read 27" in compose_box.text("logs", "--lane", "chat")  # 270 MB


def test_wrong_scales_stop_nothing_and_failed_ones_are_not_accepted(box, monkeypatch):
    monkeypatch.setenv("SEATRIAL_CACHE", str(box.folder / "cache"))
    model, other = checkpoint(box.folder / "model"), checkpoint(box.folder / "other", seed=1)
    box.roll_out()
    before = box.pids()
    assert "the scales are for other" in str(box.roll_out(lanes(box, scales_for(other)), code=3))
    assert box.pids() == before
    assert "failed their calibration" in str(failed(box.roll_out(lanes(box, scales_for(model, kl=0.2)), code=1)))
    silent = checkpoint(box.folder / "lfm2", model_type="lfm2")
    assert "not known to load" in str(failed(box.roll_out(lanes(box, scales_for(silent), model="./lfm2"), code=3)))
