"""Decode attention in plain numpy: a small kernel on which to try the loop without a GPU."""

import numpy as np


def decode_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    """`q` is by head and channel, and `k` and `v` by KV head, token and channel."""
    group = len(q) // len(k)
    k, v = k.repeat(group, axis=0), v.repeat(group, axis=0)
    scores = (q[:, None] * k).sum(axis=-1) / q.shape[-1] ** 0.5
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return (weights[..., None] * v).sum(axis=1) / weights.sum(axis=-1, keepdims=True)
