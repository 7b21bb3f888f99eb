"""Paged decode attention over a bf16, fp8 or 6-bit cache. It needs only torch and Triton."""
