"""Why a model does not fit its board, and which quantization of it would."""

import re
from dataclasses import replace

from seatrial.engines.lane_draft import LaneDraft
from seatrial.init.sizing import LEAST_CONTEXT, Room, lane_spec
from seatrial.models.model_files import ModelFiles
from seatrial.models.summary import ModelSummary

# Each with its engine, and its bits for a weight on average: scales and unquantized layers come on top of its name's.
QUANTIZATIONS = [
    ("An FP8 checkpoint", "vllm", 8.5),
    ("A 4-bit checkpoint (AWQ, GPTQ or NVFP4)", "vllm", 5.0),
    ("A Q8_0 GGUF", "llamacpp", 8.5),
    ("A Q4_K_M GGUF", "llamacpp", 4.9),
    ("A Q3_K_M GGUF", "llamacpp", 4.0),
    ("A Q2_K GGUF", "llamacpp", 3.2),
    ("An IQ1_M GGUF", "llamacpp", 2.0),
]


def why_it_does_not_fit(lane: LaneDraft, model: ModelSummary, files: ModelFiles, room: Room, fitting: list[str]) -> str:
    """Explain it for the smallest lane that was tried. `fitting` has the repository's other files that would fit."""
    weights_gib, name = model.weights_gib or 0, lane.keys.get("gguf_file") or lane.keys.get("quantization")
    problem = (
        f"{files.model} does not fit: {f'as {name} ' if name else ''}its weights take {weights_gib:.1f} GiB, and the "
        f"engine and a cache need more. A lane can have {room.usable_gib:.1f} of the {room.pools[0].total_gib:.1f} GiB."
    )
    if fitting:
        return f"{problem}\nIts file {fitting[0]} would fit. Leave the choice to init, and it takes that."
    bits = _bits(name or lane.keys["model"], files)
    engines = {lane.keys["engine"], QUANTIZATIONS[-1][1]}
    for kind, engine, smaller_bits in QUANTIZATIONS:
        smaller = replace(model, weights_gib=weights_gib * smaller_bits / bits, is_quantized=True, may_be_float32=False)
        spec = lane_spec(lane, engine=engine, context=LEAST_CONTEXT, **room.most_share(engine))
        if engine in engines and smaller_bits < bits and room.budget(spec, smaller):
            return (
                f"{problem}\n{kind} of it would fit, at about {smaller.weights_gib:.1f} GiB. Look for one on the hub."
            )
    return f"{problem}\nNo quantization of it would fit. Choose a smaller model."


def _bits(name: str, files: ModelFiles) -> float:
    """Return roughly how many bits a weight has now, by the name of its GGUF type or else by its config."""
    if found := re.findall(r"(?i)(?:^|[-._/])[it]?q([1-8])_", name):
        return int(found[-1]) + 0.9
    settings = str([files.config.get("quantization_config"), files.table("hf_quant_config.json")]).lower()
    if re.search(r"bits': 4|fp4|4bit': true|w4a", settings):
        return 5.0
    if re.search(r"bits': 8|fp8|8bit': true|w8a", settings):
        return 8.5
    return 32 if "float32" in (files.config.get("dtype"), files.config.get("torch_dtype")) else 16
