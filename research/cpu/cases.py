"""What the CPU sweep times."""

from collections.abc import Callable
from functools import partial

import numpy as np
from attention import decode_attention

HEADS, KV_HEADS, DIM = 12, 2, 64


def _einsum(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    scores = np.einsum("hgd,htd->hgt", q.reshape(KV_HEADS, -1, DIM), k) / DIM**0.5
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.einsum("hgt,htd->hgd", weights / weights.sum(axis=-1, keepdims=True), v).reshape(HEADS, DIM)


def _case(attention: Callable[..., np.ndarray], length: int) -> tuple[Callable[[], np.ndarray], int]:
    normal = partial(np.random.default_rng(length).standard_normal, dtype=np.float32)
    k, v = normal((2, KV_HEADS, length, DIM))
    return partial(attention, normal((HEADS, DIM)), k, v), k.nbytes + v.nbytes


candidate, reference = partial(_case, decode_attention), partial(_case, _einsum)
