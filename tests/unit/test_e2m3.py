import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seatrial import e2m3

CODES = np.arange(64, dtype=np.uint8)


def test_all_64_codes_mean_what_their_bits_say():
    for code in range(64):
        sign, exponent, mantissa = code >> 5, code >> 3 & 3, code & 7
        size = (1 + mantissa / 8) * 2 ** (exponent - 1) if exponent else mantissa / 8
        assert e2m3.decode(code) == (-size if sign else size)
    assert (e2m3.decode(CODES) == CODES.view(ml_dtypes.float6_e2m3fn).astype(np.float32)).all()
    assert (e2m3.encode(e2m3.decode(CODES)) == CODES).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_each_tie_goes_toward_zero(sign):
    sizes = e2m3.decode(CODES[:32])
    ties = (sizes[:-1] + sizes[1:]) / 2
    assert (e2m3.decode(e2m3.encode(sign * ties)) == sign * sizes[:-1]).all()
    assert (e2m3.decode(e2m3.encode(sign * np.nextafter(ties, np.float32(9)))) == sign * sizes[1:]).all()


def test_it_saturates_and_refuses_what_has_no_code():
    assert e2m3.encode([7.5, 7.76, 1e30, np.inf, -8, -np.inf]).tolist() == [31, 31, 31, 31, 63, 63]
    for function, wrong in [(e2m3.encode, [np.nan]), (e2m3.decode, [64]), (e2m3.pack, [1, 2]), (e2m3.unpack, [1])]:
        with pytest.raises(ValueError):
            function(wrong)


@given(st.floats(-7.5, 7.5))
def test_no_code_is_nearer(value):
    assert abs(float(e2m3.decode(e2m3.encode(value))) - value) == np.abs(e2m3.decode(CODES).astype(float) - value).min()


@given(st.lists(st.lists(st.integers(0, 63), min_size=8, max_size=8), min_size=1, max_size=3))
def test_packing_is_a_little_endian_stream(rows):
    packed = e2m3.pack(rows)
    for row, stream in zip(rows, packed, strict=True):
        assert stream.tobytes() == sum(code << 6 * i for i, code in enumerate(row)).to_bytes(6, "little")
    assert e2m3.unpack(packed).tolist() == rows
