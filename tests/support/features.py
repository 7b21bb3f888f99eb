"""A scripted vLLM lane that can have any feature, with the files that each needs."""

import json

import numpy as np
from safetensors.numpy import save_file

from seatrial.models.adapter_folder import CONFIG, GATE, WEIGHTS, AdapterFolder, Gate, Witness
from seatrial.models.checkpoint import Checkpoint
from seatrial.vllm_plugin import CAN_SERVE, IN_USE
from tests.support.checkpoints import six_bit_model, six_bit_scales_for

FINDS_THE_PLUGIN = {
    "probed": f"{CAN_SERVE} by vLLM 9",
    "plugin_log": f"{IN_USE}: a token's 256 values take 192 bytes of the pool, on the torch path",
}


def model_of(box):
    folder = box.folder / "model"
    return Checkpoint(folder.name, folder) if folder.exists() else six_bit_model(folder)


def script(**keys):
    """The value of a lane's `env.FAKE`."""
    return json.dumps(FINDS_THE_PLUGIN | keys)


def vllm_lane(box, scripted=None, **keys):
    model_of(box)
    own = {"engine": "vllm", "model": "./model", "memory_fraction": 0.01, "memory": {"resident_gib": 0.05}}
    return box.fake_lane(FINDS_THE_PLUGIN | (scripted or {}), **own | {"env": {"PYTHONPATH": "/site"}} | keys)


def adapter(box, mark, **scripted):
    """Write an adapter that has passed its gate, and signs its replies. Return the key that serves it."""
    folder = box.folder / mark
    folder.mkdir(exist_ok=True)
    signed = {"greeting": f"from-{mark}", "likeliest": 0.2, **scripted}
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": 8, "lora_alpha": 8, "script": signed}))
    save_file({"a": np.zeros(2)}, folder / WEIGHTS)
    witness = Witness(tokens=[1], base={"the": 0.7, "a": 0.3}, adapter={"the": 0.2, "a": 0.8})
    hashes = {"base": model_of(box).fingerprint, "adapter": AdapterFolder.read(folder).hash, "data": "data"}
    gate = Gate(verdict="pass", date="2026-01-01", model="model", **hashes, checks=[], witnesses=[witness])
    (folder / GATE).write_text(gate.model_dump_json())
    return {"adapter": f"./{mark}"}


def six_bit(box):
    """Write scales that serve both the 6-bit cache and fp8. Return the keys of the first."""
    scales = six_bit_scales_for(model_of(box)).model_copy(update={"kl": {"e2m3": 0.005, "fp8-calibrated": 0.005}})
    (box.folder / "scales.json").write_text(scales.model_dump_json())
    return {"kv_cache": "e2m3", "kv_scales": "./scales.json"}


def over(workers):
    """Return the keys of a lane that runs on these workers too."""
    return {"workers": [worker.entry for worker in workers], "args": {"tp": len(workers) + 1}}
