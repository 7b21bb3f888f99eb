"""The inline PTX that unpacks codes. A GPU runs it. Elsewhere a small machine here runs its text."""

import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from research.kernel import bits
from seatrial import e2m3
from tests.kernel.conftest import DEVICE
from tests.kernel.reference import in_planes

WORDS = 4096


def lop3(a, b, c, table):
    """By the PTX manual: bit 4a + 2b + c of the table is the result for those three bits."""
    terms = ((a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if table >> i & 1)
    return np.bitwise_or.reduce([np.zeros_like(a), *terms])


def run_ptx(text, constraints, operands, dtype, is_pure, pack):
    assert (constraints, pack, dtype) == (",".join(["=r", *"r" * len(operands)]), 2, tl.int16)
    registers = {f"${at}": np.array(each.handle.data).view(np.uint32) for at, each in enumerate(operands, 1)}
    instructions = {"shl.b32": np.left_shift, "shr.b32": np.right_shift, "lop3.b32": lop3}
    for name, listed in re.findall(r"([\w.]+) ([^;]*);", text.replace(".reg .b32 t;", "")):
        target, *sources = listed.split(", ")
        given = [registers[word] if word in registers else np.uint32(int(word, 0)) for word in sources]
        registers[target] = instructions[name](*given)
    result = operands[0].handle.clone()
    result.data[...] = registers["$0"].view(np.int16)
    return tl.tensor(result, operands[0].type)


@pytest.fixture(autouse=True)
def as_compiled(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(bits, "INTERPRETED", tl.constexpr(False))
        monkeypatch.setattr(tl, "inline_asm_elementwise", run_ptx)


@triton.jit
def unpack(words, out, PIECES: tl.constexpr, WORDS: tl.constexpr):
    at = tl.arange(0, WORDS)
    if PIECES == 2:
        pieces = bits.fp8_pieces(tl.load(words + at))
    else:
        pieces = bits.e2m3_pieces(tl.load(words + at), tl.load(words + WORDS + at), tl.load(words + 2 * WORDS + at))
    for piece in tl.static_range(PIECES):
        tl.store(out + piece * WORDS + at, pieces[piece])


def unpacked(data, pieces):
    out = torch.empty(pieces, WORDS, dtype=torch.float16, device=DEVICE)
    unpack[(1,)](data.view(torch.int16).to(DEVICE), out, pieces, WORDS)
    return out.cpu().float()


def test_every_e2m3_code_comes_out_of_every_place_whatever_lies_beside_it():
    codes = np.random.default_rng(0).integers(64, size=8 * WORDS)
    assert all(len(set(piece[half::2])) == 64 for piece in codes.reshape(8, -1) for half in (0, 1))
    assert (unpacked(in_planes(codes), 8).flatten().numpy() * 2**14 == e2m3.decode(codes)).all()


def test_every_fp8_code_does():
    codes = torch.randint(256, (2 * WORDS,), dtype=torch.uint8, generator=torch.manual_seed(0))
    expected = codes.view(torch.float8_e4m3fn).float()
    expected = torch.where(expected.isnan(), torch.where(codes > 127, -480, 480), expected)  # so no slot needs a mask
    assert torch.equal(unpacked(codes, 2).T.flatten() * 2**8, expected)


@pytest.mark.parametrize(("shift", "mask"), [(3, 0x0004), (-3, 0x2000)])
def test_a_mask_that_lets_the_other_word_in_is_refused(shift, mask):
    with pytest.raises(ValueError, match="other word"):
        bits.move_in_ptx(shift, mask, "0")
