import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seatrial.ledger import judge

LENGTHS = (128, 4096, 8192, 65536, 262144)
RANK = {"discard": 0, "parked": 1, "keep": 2}
ratios = st.lists(st.floats(0.9, 1.12), min_size=5, max_size=5)


def row(per_l, ref=(100,) * 5, correctness=True):
    return {
        "correctness": correctness,
        "per_L": dict(zip(LENGTHS, per_l, strict=False)),
        "ref_us": dict(zip(LENGTHS, ref, strict=True)),
    }


BEST = json.loads(json.dumps(row([1] * 5)))  # as a ledger stores it


@pytest.mark.parametrize(
    ("candidate", "status"),
    [
        ({"correctness": False}, "crash"),
        (row([1, 1, float("nan"), 1, 1]), "crash"),
        (row([2] * 4), "crash"),
        (row([2] * 5, correctness=False), "discard"),
        (row([1.021] * 5), "keep"),
        (row([1.02] * 5), "parked"),
        (row([1.01] * 5), "discard"),
        (row([2, 1, 1, 1, 1]), "discard"),
        (row([2, 1.006, 1.006, 1.006, 1.006]), "parked"),
        (row([0.9, 1.2, 1.2, 1.2, 1.2]), "keep"),
        (row([0.96, 0.96, 1.5, 1.5, 1.5]), "discard"),
        (row([0.97, 0.97, 1.5, 1.5, 1.5]), "keep"),
        (row([9, 9, 1, 1, 1], ref=[116, 84, 100, 100, 100]), "discard"),
        (row([2] * 5, ref=[115, 85, 115, 100, 100]), "keep"),
        (row([2] * 5, ref=[116, 84, 116, 100, 100]), "noisy"),
    ],
)
def test_each_outcome(candidate, status):
    assert judge(candidate, BEST)[0] == status


def test_rel_is_the_ratio_to_the_best_where_the_reference_held():
    assert judge(row([3] * 5, ref=[200, 100, 100, 100, 100]), row([2] * 5))[2] == dict.fromkeys(LENGTHS[1:], 1.5)


@given(
    ratios, st.lists(st.floats(1, 1.05), min_size=5, max_size=5), st.lists(st.floats(80, 120), min_size=5, max_size=5)
)
def test_a_better_result_never_gets_a_worse_status(per_l, factors, ref):
    before = judge(row(per_l, ref), BEST)[0]
    after = judge(row([a * b for a, b in zip(per_l, factors, strict=True)], ref), BEST)[0]
    assert after == "noisy" if before == "noisy" else RANK[after] >= RANK[before]


@given(ratios)
def test_the_order_of_the_rules(per_l):
    assert judge(row(per_l), None)[0] == "baseline"
    assert judge(row(per_l, correctness=False), None)[0] == "discard"
    assert judge(row(per_l, ref=[200] * 5), BEST)[0] == "noisy"
    assert judge(row(per_l, ref=[200] * 5, correctness=False), BEST)[0] == "discard"
    assert judge(row(per_l), row(per_l))[0] == "discard"


@given(ratios)
def test_parked_is_keep_with_the_gains_halved(per_l):
    assert (judge(row(per_l), BEST)[0] in ("keep", "parked")) == (judge(row(per_l), BEST, min_gain=0.01)[0] == "keep")
