"""The vLLM plug-in without vLLM: its torch path, its choice of the kernels, and its check at boot."""

from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from seatrial.vllm_plugin import CannotServe, self_check, torch_path
from seatrial.vllm_plugin.kernel import attention as served_attention
from seatrial.vllm_plugin.kernel import cache as served_cache
from seatrial.vllm_plugin.layer import EngineStep, SixBitLayer
from tests.kernel.conftest import DEVICE
from tests.kernel.reference import assert_close, attention, expected_codes, scales, stored

PAGE = 32


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make_layer(heads=2, dim=64, is_rotated=True):
    return SixBitLayer(scales(heads, dim, is_rotated=is_rotated), heads, dim, 0, 1, torch.device(DEVICE))


@pytest.mark.parametrize("dim", [64, 256])
def test_the_torch_path_writes_the_reference_codecs_bytes(dim):
    layer = make_layer(dim=dim, is_rotated=False)
    k, _ = layer.sides(pool := torch.zeros(2, *layer.page_shape(PAGE), dtype=torch.uint8, device=DEVICE))
    k.scale.fill_(1), k.centre.zero_()
    values = 3 * torch.randn(6, 2, dim)
    values.view(-1)[:576] = torch.arange(-9, 9, 1 / 32)  # every tie
    torch_path.append(k, values.to(DEVICE), torch.tensor([32, 33, 34, 35, 36, -1], device=DEVICE))
    assert torch.equal(pool[1, :2, :5].transpose(0, 1).cpu(), expected_codes("e2m3", values[:5], k))
    assert not (pool[0].any() or pool[1, 2:].any() or pool[1, :, 5:].any())


@pytest.mark.parametrize("use_kernels", [False, True])
@pytest.mark.parametrize(("is_rotated", "dim"), [(True, 64), (True, 128), (False, 64)])
def test_steps_of_chunked_prefill_speculation_and_decode(monkeypatch, use_kernels, is_rotated, dim):
    monkeypatch.setattr(torch_path, "MOST_VALUES", 40 * dim)  # so that the longer requests go head by head
    monkeypatch.setattr(torch_path, "MOST_QUERY_TOKENS", 15)  # and the longest in two parts
    layer, steps = make_layer(dim=dim, is_rotated=is_rotated), [(20, 3, 0), (15, 1, 6), (4, 1, 4), (1, 1, 1)]
    padded = torch.full((6, 6, PAGE, dim * 3 // 4), 255, dtype=torch.uint8, device=DEVICE)  # as a hybrid's may be
    pool, table = padded[:, :4], torch.tensor([[4, 1], [5, 0], [2, 3]], dtype=torch.int32, device=DEVICE)
    (k, v), seen = layer.sides(pool), [0, 0, 0]
    keys, values, queries = torch.randn(3, 40, 2, dim), torch.randn(3, 40, 2, dim), torch.randn(3, 40, 6, dim)
    for counts in steps:
        rows = [row for row, count in enumerate(counts) for _ in range(count)]
        at = torch.tensor([seen[row] + offset for row, count in enumerate(counts) for offset in range(count)])
        seen, starts = [*map(sum, zip(seen, counts, strict=True))], [0, *accumulate(counts)]
        slots = (table.cpu()[rows, at // PAGE] * PAGE + at % PAGE).long().to(DEVICE)
        step = EngineStep.of(starts, torch.tensor(seen, device=DEVICE), table, slots, use_kernels)
        assert len(step.by_torch) == sum(-(-count // 15) for count in counts if count > 4 or not use_kernels)
        q, new_k, new_v = (each[[*rows, 0], [*at, 0]].to(DEVICE) for each in (queries, keys, values))  # and padding
        layer.append(pool, step, new_k, new_v)
        layer.attend(pool, step, q, 0.1, out := torch.zeros_like(q))
        for row, (length, count) in enumerate(zip(seen, counts, strict=True)):
            held = stored("e2m3", keys[row, :length], k), stored("e2m3", values[row, :length], v)
            expected = attention(queries[row, length - count : length], *held, 0.1)
            assert_close(out[starts[row] : starts[row + 1]], expected, 5e-3)
    assert (padded[:, 4:] == 255).all()


def test_a_long_prompts_mask_takes_no_memory(monkeypatch):
    masks, layer = [], make_layer(dim=64, is_rotated=True)
    monkeypatch.setattr(
        torch_path, "scaled_dot_product_attention", lambda q, k, v, mask, scale: masks.append(mask) or q
    )
    sides = layer.sides(torch.zeros(1, *layer.page_shape(PAGE), dtype=torch.uint8, device=DEVICE))
    torch_path.attend(torch.zeros(100, 6, 64, device=DEVICE), *sides, torch.zeros(32, device=DEVICE), 32 * PAGE, 1)
    (mask,) = masks
    assert (mask.seq_len_q, mask.seq_len_kv) == (100, 32 * PAGE)
    with torch._C.DisableTorchFunctionSubclass():
        assert mask.numel() <= 2


@pytest.mark.parametrize(
    ("ranks", "own", "expected"), [(2, 2, [[0, 1], [2, 3]]), (8, 1, [[0], [0], [1], [1], [2], [2], [3], [3]])]
)
def test_each_rank_takes_the_scales_of_its_own_heads(ranks, own, expected):
    grids = {"scale": [[1] * 64] * 4, "centre": [[head] * 64 for head in range(4)]}
    layers = [SixBitLayer({"k": grids, "v": grids}, own, 64, rank, ranks, "cpu") for rank in range(ranks)]
    assert [layer.sides(torch.zeros(1, 2 * own))[1].centre[:, 0].tolist() for layer in layers] == expected
    with pytest.raises(CannotServe, match="4 KV heads of 64 channels"):
        SixBitLayer({"k": grids, "v": grids}, own, 128, 0, ranks, "cpu")


@pytest.fixture
def short_check(monkeypatch):
    if DEVICE == "cpu":  # the interpreter appends a token in 20 ms
        monkeypatch.setattr(self_check, "LENGTHS", (1, 40, 33, 3, 20, 50))


def compare(layer, dtype=torch.bfloat16):
    self_check.compare_kernels(layer, 3 * layer.heads, dtype, torch.device(DEVICE))


@pytest.mark.parametrize(("dtype", "centre"), [(torch.bfloat16, 1), (torch.bfloat16, 300), (torch.float16, 30)])
def test_sound_kernels_pass_the_check_at_boot_however_large_the_centres(short_check, dtype, centre):
    layer = make_layer(heads=1)
    for side in layer.sides(torch.zeros(1, 2)):
        side.centre.mul_(centre)
    compare(layer, dtype)


def without(cache, side, **changes):
    return replace(cache, **{side: replace(getattr(cache, side), **changes)})


BROKEN_DECODES = {
    "loses the last token": lambda run, q, cache, table, lengths, scale: run(q, cache, table, lengths - 1, scale),
    "reads past the end": lambda run, q, cache, table, lengths, scale: run(q, cache, table, lengths + 1, scale),
    "has the wrong scale": lambda run, q, cache, table, lengths, scale: run(q, cache, table, lengths, 1.1 * scale),
    "skips K's rotation": lambda run, q, cache, *rest: run(q, without(cache, "k", balance=None), *rest),
    "gives NaN": lambda run, *given: run(*given) * torch.nan,
}


@pytest.mark.parametrize("fault", BROKEN_DECODES)
def test_a_broken_decode_kernel_stops_the_boot(short_check, monkeypatch, fault):
    sound = served_attention.decode_attention
    monkeypatch.setattr(served_attention, "decode_attention", lambda *given: BROKEN_DECODES[fault](sound, *given))
    with pytest.raises(CannotServe, match="the decode kernel and the torch path differ"):
        compare(make_layer(heads=1))


@pytest.mark.parametrize(("factor", "skipped"), [(1.01, 0), (1, 1)])
def test_a_broken_append_kernel_stops_the_boot(short_check, monkeypatch, factor, skipped):
    sound = served_cache.Cache.append

    def broken(cache, k, v, slots):
        sound(cache, k[skipped:], v[skipped:] * factor, slots[skipped:])

    monkeypatch.setattr(served_cache.Cache, "append", broken)
    with pytest.raises(CannotServe, match="the append kernel and the torch path differ"):
        compare(make_layer(heads=1))
