import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from seatrial.base.errors import BadInput
from seatrial.models.checkpoint import Checkpoint
from seatrial.models.overlay import SCALES_SHARD, SCHEME, verify_overlay, vllm_layer_names, write_overlay
from seatrial.models.scales import Mjolnir, read_either, read_scales
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import load_shape
from seatrial.scripts.plan_rollout import plan_rollout
from tests.support.checkpoints import checkpoint, scales_for


def overlay_of(model):
    before = {path: path.read_bytes() for path in model.folder.iterdir()}
    write_overlay(model, scales_for(model), folder := Path("overlay"))
    verify_overlay(folder, scales_for(model))
    assert {path: path.read_bytes() for path in model.folder.iterdir()} == before
    return folder


def as_vllm_reads(folder):
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values()
    return [pair for shard in set(shards) for pair in load_file(folder / shard).items()]


def test_an_overlay_links_the_weights_and_adds_the_scales(tmp_path):
    folder = overlay_of(checkpoint(tmp_path / "model"))
    assert {path.name for path in folder.iterdir() if path.is_symlink()} == {"model.safetensors", "tokenizer.json"}
    tensors = dict(as_vllm_reads(folder))
    assert tensors["model.layers.1.self_attn.k_scale"] == pytest.approx([0.1])
    assert tensors["model.layers.1.self_attn.v_scale"] == pytest.approx([0.01])
    assert json.loads((folder / "config.json").read_text())["quantization_config"]["kv_cache_scheme"] == SCHEME


@pytest.mark.parametrize(
    ("existing", "added"),
    [
        ({"quant_method": "compressed-tensors", "config_groups": {"g": {"w": 4}}}, {"kv_cache_scheme": SCHEME}),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, {"kv_cache_scheme": SCHEME}),
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, {}),
    ],
)
def test_a_quantization_config_is_merged(tmp_path, existing, added):
    folder = overlay_of(checkpoint(tmp_path / "model", quantization_config=existing))
    assert json.loads((folder / "config.json").read_text())["quantization_config"] == existing | added


def test_modelopts_own_file_is_merged_and_older_scales_are_replaced(tmp_path):
    old = {"backbone.layers.0.mixer.k_proj.k_scale": np.ones(1, np.float32)}
    model = checkpoint(tmp_path / "model", extra=old, module="backbone.layers.{}.mixer")
    (model.folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    folder = overlay_of(model)
    merged = json.loads((folder / "hf_quant_config.json").read_text())
    assert merged == {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    assert "quantization_config" not in json.loads((folder / "config.json").read_text())
    assert [float(value[0]) for name, value in as_vllm_reads(folder) if name in old] == [pytest.approx(0.1)]
    original, copied = (load_file(each / "model.safetensors") for each in (model.folder, folder))
    assert all((original[name] == copied[name]).all() for name in original.keys() - old.keys())


@pytest.mark.parametrize(
    ("config", "cause"), [({"quantization_config": {"quant_method": "awq"}}, "awq"), ({"kv_lora_rank": 512}, "MLA")]
)
def test_no_overlay_is_made_that_vllm_would_ignore_or_misread(tmp_path, config, cause):
    with pytest.raises(BadInput, match=cause):
        overlay_of(checkpoint(tmp_path / "model", **config))
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("damage", ["weights", "scale", "config", "link"])
def test_a_damaged_overlay_is_found(tmp_path, damage):
    folder = overlay_of(model := checkpoint(tmp_path / "model"))
    if damage == "weights":
        (checkpoint(tmp_path / "other", 1).folder / "model.safetensors").replace(model.folder / "model.safetensors")
    elif damage == "scale":
        save_file({name: 2 * each for name, each in load_file(folder / SCALES_SHARD).items()}, folder / SCALES_SHARD)
    elif damage == "config":
        (folder / "config.json").write_text("{}")
    else:
        (model.folder / "model.safetensors").unlink()
    with pytest.raises(BadInput):
        verify_overlay(folder, scales_for(model))


def test_the_fingerprint_does_not_depend_on_sharding(tmp_path):
    model = checkpoint(tmp_path / "model")
    (tmp_path / "split").mkdir()
    (tmp_path / "split" / "config.json").write_text("{}")
    for number, (name, tensor) in enumerate(load_file(model.folder / "model.safetensors").items()):
        save_file({name: tensor}, tmp_path / "split" / f"{number}.safetensors")
    assert Checkpoint("split", tmp_path / "split").fingerprint == model.fingerprint
    assert checkpoint(tmp_path / "stretched", rope_theta=10).fingerprint != model.fingerprint


def test_mjolnirs_form_is_written_and_read(tmp_path):
    model = checkpoint(tmp_path / "model", module="backbone.layers.{}.mixer")
    scales, path = scales_for(model), tmp_path / "theirs.json"
    path.write_text(Mjolnir.of(scales, vllm_layer_names(model, scales)).model_dump_json())
    written = json.loads(path.read_text())
    assert (list(written), written["format"]) == (["format", "model", "tokens", "amax"], "mjolnir.kv_scales/2")
    assert written["amax"]["model.layers.1.mixer.attn"] == {"k": [[1, 44.8]], "v": [[4.48, 0]]}
    assert read_either(path).layers == scales.layers
    assert read_either(path).layers[0].k.scale[0][1] == 44.8 / 7.5
    with pytest.raises(BadInput, match="--import"):
        read_scales(path)


@pytest.mark.parametrize(("old", "new"), [('"version":1', '"version":2'), ("44.8", "NaN"), ("[[1.0,", "[[1.0],[1,")])
def test_a_wrong_scales_file_names_its_key(tmp_path, old, new):
    (path := tmp_path / "s.json").write_text(scales_for(checkpoint(tmp_path / "m")).model_dump_json().replace(old, new))
    with pytest.raises(BadInput, match=r"s\.json: (version|layers\.0\.k\.amax)"):
        read_scales(path)


def lane(box, **keys):
    return load_shape(box.shape({"chat": box.fake_lane(engine="vllm", **{"model": "./model"} | keys)}))


def test_plan_warns_of_an_fp8_cache_without_scales(box):
    model, fp8 = checkpoint(box.folder / "model"), {"kv-cache-dtype": "fp8"}
    checkpoint(box.folder / "scaled", extra={"model.layers.0.self_attn.k_scale": np.ones(1)})
    (box.folder / "kv_scales.json").write_text(scales_for(model).model_dump_json())
    assert "runs at scale 1.0. Run `seatrial calibrate`" in plan_rollout(lane(box, args=fp8)).text()
    assert "unless its checkpoint" in plan_rollout(lane(box, args=fp8, model="not/fetched")).warnings[0]
    for keys in ({}, {"args": fp8, "kv_scales": "."}, {"args": fp8, "model": "./scaled"}):
        assert plan_rollout(lane(box, **keys)).warnings == []


def test_scales_need_an_fp8_cache_on_vllm_and_move_the_lanes_hash(box):
    model, hashes = checkpoint(box.folder / "model"), set()
    for amax in (1, 2):
        (box.folder / "kv_scales.json").write_text(scales_for(model, amax).model_dump_json())
        service = render_release(lane(box, kv_scales="./kv_scales.json")).services["chat"]
        assert service.arguments[service.arguments.index("--kv-cache-dtype") + 1] == "fp8"
        hashes.add(service.hash)
    assert len(hashes) == 2
    with pytest.raises(BadInput, match="kv-cache-dtype"):
        lane(box, kv_scales=".", args={"kv-cache-dtype": "bfloat16"})
    for args in ({"hf-config-path": "x"}, {"load-format": "dummy"}, {"hf-overrides": {"rope_theta": 1}}):
        with pytest.raises(BadInput, match=r"bypass the scales|measured without it"):
            lane(box, kv_scales=".", args=args)
    with pytest.raises(BadInput, match="for vllm lanes"):
        load_shape(box.shape({"chat": box.fake_lane(kv_scales=".")}))
