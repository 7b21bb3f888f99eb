import pytest
import torch

from research.kernel.attention import decode_attention
from research.kernel.cache import BITS, HEAD_DIMS, PAGE_SIZES, Cache
from tests.kernel.conftest import DEVICE
from tests.kernel.reference import assert_close, attention, expected_codes, paged, scales, stored

TOLERANCE = {"bf16": 1e-2, "fp8": 3e-3, "e2m3": 3e-3}  # of the products' own types: bf16, and else float16
each_format = pytest.mark.parametrize("format", BITS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(
    format, lengths, tokens=1, group=3, heads=2, dim=64, page_size=16, splits=None, size=1, scale=None, is_rotated=True
):
    ks, vs = ([factor * torch.randn(length, heads, dim) for length in lengths] for factor in (size, 1 / size))
    q = (2 * torch.randn(len(lengths), tokens, heads * group, dim) / size).bfloat16().float()
    cache, table, counts = paged(format, ks, vs, page_size, scales(heads, dim, size, is_rotated))
    out = decode_attention(q.to(DEVICE), cache, table, counts, scale, splits)
    for got, query, k, v in zip(out, q, ks, vs, strict=True):
        assert_close(
            got, attention(query, stored(format, k, cache.k), stored(format, v, cache.v), scale), TOLERANCE[format]
        )


@each_format
@pytest.mark.parametrize("dim", HEAD_DIMS)
@pytest.mark.parametrize("page_size", PAGE_SIZES)
def test_a_ragged_batch_around_page_edges(format, dim, page_size):
    tokens = 1 + (PAGE_SIZES.index(page_size) + HEAD_DIMS.index(dim)) % 4
    lengths = [page_size - 1, page_size, page_size + 1, 2 * page_size + 2]
    check(format, lengths, tokens, dim=dim, page_size=page_size, splits=2)


@pytest.mark.parametrize("dim", HEAD_DIMS)
def test_scales_without_a_rotation(dim):
    check("e2m3", [5, 70], tokens=2, dim=dim, splits=2, is_rotated=False)


@each_format
@pytest.mark.parametrize("splits", [None, 1, 3, 18])
def test_any_split_merges_to_the_same_even_where_a_query_sees_none_of_it(format, splits):
    check(format, [65, 130, 1100], tokens=4, heads=1, splits=splits)


@each_format
@pytest.mark.parametrize(("group", "tokens", "dim"), [(1, 1, 64), (6, 4, 256), (16, 4, 128), (16, 3, 256), (71, 2, 64)])
def test_any_grouping_of_heads(format, group, tokens, dim):
    check(format, [70], tokens, group, dim=dim, scale=0.05)


@each_format
def test_a_query_with_nothing_to_see_gives_zeros(format):
    check(format, [0, 1, 3, 4], tokens=4, splits=2)


@each_format
@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_scales_beyond_float16(format, size):
    check(format, [40], size=size)


@each_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_result_has_the_querys_type(format, dtype):
    k, v, q = torch.randn(40, 2, 64), torch.randn(40, 2, 64), torch.randn(1, 4, 2, 64).bfloat16().to(dtype)
    cache, table, lengths = paged(format, [k], [v], 16)
    out = decode_attention(q.to(DEVICE).transpose(1, 2), cache, table.long(), lengths.long())
    assert out.dtype == dtype
    assert_close(out[0], attention(q[0].transpose(0, 1), stored(format, k, cache.k), stored(format, v, cache.v)), 2e-2)


@each_format
@pytest.mark.parametrize("dim", HEAD_DIMS)
@pytest.mark.parametrize("is_scaled", [False, True])
def test_appending_writes_the_reference_codecs_bytes_and_no_others(format, dim, is_scaled):
    fp8_values = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    edges = torch.cat(
        [torch.arange(0, 8, 1 / 16), fp8_values, (fp8_values[1:] + fp8_values[:-1]) / 2, torch.tensor([1e9])]
    )
    k, v = (3 * torch.randn(9, 2, dim) for _ in "kv")
    k.view(-1)[: 2 * len(edges)] = torch.cat([edges, -edges])
    cache = Cache.empty(format, 3, 16, 2, dim, DEVICE, scales(2, dim) if is_scaled else None)
    slots = torch.tensor([47, 0, 15, 16, 31, 5, 40, 33, -1])
    for pages in (cache.k, cache.v):
        pages.data.fill_(77)
    cache.append(k.to(DEVICE), v.to(DEVICE), slots.to(DEVICE))
    for pages, values in ((cache.k, k), (cache.v, v)):
        expected = torch.full_like(pages.data, 77, device="cpu")
        expected[slots[:-1] // 16, :, slots[:-1] % 16] = expected_codes(format, values[:-1], pages)
        assert torch.equal(pages.data.cpu(), expected)


@pytest.mark.parametrize("dim", HEAD_DIMS)
def test_appending_rotates_first(dim):
    cache, new = Cache.empty("e2m3", 1, 16, 2, dim, DEVICE, scales(2, dim, is_rotated=True)), torch.randn(2, 16, 2, dim)
    cache.append(*new.to(DEVICE), torch.arange(16, device=DEVICE))
    for pages, values in zip((cache.k, cache.v), new, strict=True):
        differing = pages.data[0].transpose(0, 1).cpu() != expected_codes("e2m3", values, pages)
        assert differing.sum() <= 2  # a value near a tie may round either way


@pytest.mark.parametrize("shape", [(1, 5, 2, 64), (1, 1, 3, 64), (1, 1, 2, 128), (2, 1, 2, 64)])
def test_a_query_that_does_not_fit_the_cache_is_refused(shape):
    with pytest.raises(ValueError, match="needs"):
        decode_attention(torch.zeros(shape), *paged("e2m3", [torch.zeros(9, 2, 64)], [torch.zeros(9, 2, 64)], 16))
