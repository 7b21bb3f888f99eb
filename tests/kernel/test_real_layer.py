import json
from pathlib import Path

import pytest
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from research.kernel.attention import decode_attention
from research.kernel.cache import Cache
from seatrial.base.errors import CouldNotRun
from seatrial.models import causal_lm
from seatrial.models.checkpoint import Checkpoint
from seatrial.scripts.kv_calibrate import CalibrateOptions, kv_calibrate
from seatrial.sweep.worker import load, relative_error
from tests.kernel.conftest import DEVICE
from tests.kernel.reference import assert_close, attention, stored
from tests.support.box import unavailable

MODEL, LAYER = "HuggingFaceTB/SmolLM2-135M-Instruct", 11
PROMPT = "The tide turned at noon, and the pilot took the ship out past the breakwater into a grey and rising sea. " * 3


def test_a_real_layer_goes_through_calibration_packing_and_the_kernel():
    try:
        checkpoint = Checkpoint.find(MODEL)
    except CouldNotRun as error:
        unavailable(str(error))
    scales = kv_calibrate(MODEL, Path("scales"), options=CalibrateOptions(context=128, max_tokens=384)).scales
    seen = {}

    def spy(module, *states, **options):
        seen[module.layer_idx] = [each[0].transpose(0, 1) for each in states[:3]]
        return sdpa_attention_forward(module, *states, **options)

    AttentionInterface.register("spy", spy)
    model = causal_lm.load_model(checkpoint, torch.device("cpu"), attn_implementation="spy")
    with torch.no_grad():
        model(**causal_lm.load_tokenizer(checkpoint)(PROMPT, return_tensors="pt"))
    (q, k, v), layer = seen[LAYER], json.loads(scales.read_text())["layers"][str(LAYER)]
    pages, at = torch.tensor([3, 0, 4, 1, 2], device=DEVICE), torch.arange(len(k), device=DEVICE)
    for format in ("fp8", "e2m3"):
        cache = Cache.empty(format, 5, 16, 3, 64, DEVICE, layer)
        cache.append(k.to(DEVICE), v.to(DEVICE), pages[at // 16] * 16 + at % 16)
        out = decode_attention(q[None, -4:].to(DEVICE), cache, pages[None], at[-1:] + 1)[0]
        assert_close(out, attention(q[-4:], stored(format, k, cache.k), stored(format, v, cache.v)), 1e-2)
        assert 0.001 < relative_error(out, attention(q[-4:], k, v)) < 0.15  # what the format itself costs


@pytest.mark.parametrize(("tokens", "batch"), [(1, 1), (4, 2)])
def test_the_sweeps_cases_agree_with_their_reference(tokens, batch):
    cases, shape = Path(__file__).parents[2] / "research" / "cases.py", {"query_heads": 4, "kv_heads": 2, "dim": 64}
    made = {
        name: load(f"{cases}:{name}")(40, query_tokens=tokens, batch=batch, page_size=16, device=DEVICE, **shape)
        for name in ("sdpa", "bf16", "fp8", "e2m3")
    }
    assert all(relative_error(call(), made["sdpa"][0]()) < 0.02 for call, _ in made.values())
    assert [size // (40 * 2 * 2 * 8) for _, size in made.values()] == [16, 16, 8, 6]
