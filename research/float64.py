"""What the kernels should compute, in float64 and with none of their code."""

from __future__ import annotations

import functools

import torch

E2M3_SIZES = (
    [code / 8 for code in range(16)] + [2 + code / 4 for code in range(8)] + [4 + code / 2 for code in range(8)]
)


def hadamard(dim: int) -> torch.Tensor:
    pair = torch.tensor([[1, 1], [1, -1]], dtype=torch.float64)
    return functools.reduce(torch.kron, [pair] * (dim.bit_length() - 1)) / dim**0.5


def round_trip(
    format: str, values: torch.Tensor, scale: torch.Tensor, centre: torch.Tensor, balance: torch.Tensor | None
) -> torch.Tensor:
    """Return what a cache gives back for these values, which are by token, KV head and channel."""
    if format == "bf16":
        return values.bfloat16().double()
    rotation = hadamard(values.shape[-1]).to(values.device)
    scaled = (((values.double() if balance is None else values.double() * balance @ rotation) - centre) / scale).float()
    if format == "fp8":
        codes = scaled.clamp(-448, 448).cpu().to(torch.float8_e4m3fn).double().to(values.device)
    else:
        sizes = torch.tensor(E2M3_SIZES, device=values.device)
        codes = sizes[torch.bucketize(scaled.abs(), (sizes[1:] + sizes[:-1]) / 2)].copysign(scaled).double()
    return codes * scale + centre if balance is None else (codes * scale + centre) @ rotation / balance


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None = None) -> torch.Tensor:
    """Attend for one sequence, whose last tokens are `q`. All are by token, head and channel."""
    tokens, _, dim = q.shape
    scores = torch.einsum("qhgd,khd->hgqk", q.double().unflatten(1, (k.shape[1], -1)), k.double())
    at = torch.arange(len(k), device=k.device)
    is_later = at > torch.arange(len(k) - tokens, len(k), device=k.device)[:, None]
    weights = (scores * (scale or dim**-0.5)).masked_fill(is_later, -torch.inf).softmax(-1).nan_to_num(0)
    return torch.einsum("hgqk,khd->qhgd", weights, v.double()).flatten(1, 2)
