"""A lane with the 6-bit cache, on the scripted engine, which finds the plug-in as vLLM does."""

import shutil

from seatrial.base import paths
from seatrial.vllm_plugin import CAN_SERVE, CANNOT_SERVE, IN_USE
from tests.support.box import failed
from tests.support.checkpoints import six_bit_model, six_bit_scales_for

SERVES = {
    "probed": f"{CAN_SERVE} by vLLM 9",
    "log": f"{IN_USE}: a token's 256 values take 192 bytes of the pool, on the torch path",
}


def lanes(box, scales, script, image_path="/site"):
    (box.folder / "kv_scales.json").write_text(scales.model_dump_json())
    keys = {"engine": "vllm", "model": "./model", "kv_cache": "e2m3", "kv_scales": ".", "memory_fraction": 0.01}
    return {"chat": box.fake_lane(script, **keys, env={"PYTHONPATH": image_path})}


def test_the_engine_finds_the_plugin_and_a_lane_that_does_not_use_it_is_rejected(either_box):
    box = either_box
    scales = six_bit_scales_for(six_bit_model(box.folder / "model"))
    first = box.roll_out(lanes(box, scales, SERVES))
    details = {check["name"]: check["detail"] for check in first["checks"]}
    assert details["chat.plugin"].startswith(f"vLLM 9 register {len(scales.model_dump_json())} ")
    assert "6 bits a value" in details["chat.kv_cache"]

    silent = box.roll_out(lanes(box, scales, SERVES | {"log": "as bf16"}), code=1)
    assert ("does not say" in failed(silent)["chat.kv_cache"], silent["live"]) == (True, first["release"])


def test_what_cannot_serve_stops_nothing_and_a_rollback_has_its_own_plugin(box):
    model = six_bit_model(box.folder / "model")
    scales = six_bit_scales_for(model)
    first, pids = box.roll_out(lanes(box, scales, SERVES)), box.pids()
    for changed, script, check, cause in (
        (scales, {"probed": f"{CANNOT_SERVE}: vLLM 0.27.1 lacks the hook"}, "plugin", "0.27.1 lacks the hook"),
        (scales, {}, "plugin", "did not load the plug-in"),
        (six_bit_scales_for(model, kl=0.5), SERVES, "kv_scales", "failed their calibration"),
        (scales.model_copy(update={"fingerprint": "other"}), SERVES, "model", "(weights other)"),
    ):
        assert cause in failed(box.roll_out(lanes(box, changed, script), code=1))[f"chat.{check}"]
    assert box.pids() == pids

    box.roll_out()
    (box.folder / "kv_scales.json").unlink()
    shutil.rmtree(next(paths.home().glob("files/*/seatrial_kv")))
    assert box.run("rollback")["live"] == first["release"]


def test_doctor_judges_a_lane_that_was_never_rolled_out(either_box):
    box = either_box
    shape = box.shape(lanes(box, six_bit_scales_for(six_bit_model(box.folder / "model")), SERVES))
    assert "chat.plugin" in {check["name"] for check in box.run("doctor", "--shape", shape)["checks"]}
    (box.folder / "kv_scales.json").unlink()
    assert failed(box.run("doctor", "--shape", shape, code=1)).keys() == {"files", "chat.kv_scales"}


def test_an_image_that_needs_its_own_pythonpath_is_refused_before_the_boot(compose_box):
    scales = six_bit_scales_for(six_bit_model(compose_box.folder / "model"))
    refused = compose_box.roll_out(lanes(compose_box, scales, SERVES, image_path=""), code=1)
    assert "repeat it in lanes.chat.env" in failed(refused)["chat.plugin"]
