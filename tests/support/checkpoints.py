"""Checkpoints of a few numbers, and scales for them."""

import json

import numpy as np
from safetensors.numpy import save_file

from seatrial.models.checkpoint import Checkpoint
from seatrial.models.scales import Layer, Rotated, Scales, Side


def checkpoint(folder, seed=0, extra=None, module="model.layers.{}.self_attn", **config):
    folder.mkdir()
    chance = np.random.default_rng(seed)
    tensors = {f"{module.format(n)}.{side}_proj.weight": chance.random((4, 4)) for n in (0, 1) for side in "kv"}
    save_file(tensors | (extra or {}), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **config}))
    (folder / "tokenizer.json").write_text("{}")
    return Checkpoint(folder.name, folder)


def scales_for(model, amax=44.8, kl=0.005):
    layer = Layer(k=Side.by_amax([[1.0, amax]]), v=Side.by_amax([[4.48, 0.0]]))
    return Scales(
        model=model.name,
        measured_on=model.name,
        fingerprint=model.fingerprint,
        tokens=100,
        context=64,
        max_kl=0.1,
        kl={"fp8-calibrated": kl},
        layers={0: layer, 1: layer},
    )


def six_bit_scales_for(model, context=1024, dim=64, kl=0.005):
    ones = [[1.0] * dim]
    side = Side.by_amax(ones).model_copy(update={"rotated": Rotated(balance=ones, centre=ones, scale=ones)})
    layers = dict.fromkeys([0, 1], Layer(k=side, v=side))
    return scales_for(model).model_copy(update={"context": context, "kl": {"e2m3": kl}, "layers": layers})


def six_bit_model(folder, **config):
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 128}
    return checkpoint(folder, **sizes | {"max_position_embeddings": 8192} | config)
