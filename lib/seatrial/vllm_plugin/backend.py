"""The attention backend that vLLM loads. Only this file knows vLLM's classes."""

from __future__ import annotations

import functools
import json
import os
import sys
import time
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder, MultipleOf
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from . import IN_USE, PAGE_TOKENS, SCALES_VARIABLE, CannotServe, torch_path
from .kernel.pages import HEAD_DIMS
from .layer import EngineStep, SixBitLayer, has_kernels
from .self_check import compare_kernels

REPORT_EVERY_S = 60  # so that a check finds the line, however much of the log has been trimmed
LEAST_TRITON = (3, 6)


def register() -> None:
    sizing = {"num_head_slots", "state_content_bytes"} <= {field.name for field in fields(AttentionSpec)}
    if not (sizing and hasattr(AttentionBackend, "customize_spec")):
        raise ImportError("AttentionBackend.customize_spec, with which a backend sizes its pages")
    if torch.version.cuda:
        import triton

        if tuple(map(int, triton.__version__.split(".")[:2])) < LEAST_TRITON:
            raise ImportError(f"Triton 3.6 or newer, and it has {triton.__version__}")
    for name in (AttentionBackendEnum.CUSTOM, AttentionBackendEnum.CPU_ATTN):  # a CPU ignores --attention-backend
        register_backend(name, f"{__name__}.SixBitBackend")


@functools.cache
def scales() -> Any:
    return json.loads(Path(os.environ[SCALES_VARIABLE]).read_bytes())


class SixBitBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[SixBitAttention]:
        return SixBitAttention

    @staticmethod
    def get_builder_cls() -> type[StepBuilder]:
        return StepBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        """On a GPU vLLM splits a hybrid's large blocks into pages. On a CPU it would then zero the wrong ones."""
        return [MultipleOf(PAGE_TOKENS) if current_platform.is_cpu() else PAGE_TOKENS]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        """A checkpoint may have such scales for an fp8 cache. They go unused."""
        return True

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        slots, size = 2 * spec.num_kv_heads, spec.head_size * 6 // 8
        return replace(spec, dtype=torch.uint8, num_head_slots=slots, state_content_bytes=size)


class StepBuilder(AttentionMetadataBuilder):
    """It claims no support for CUDA graphs, so vLLM captures only what lies between the attention layers."""

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> EngineStep:
        batch, requests = common_attn_metadata, common_attn_metadata.num_reqs
        if batch.causal is not True or batch.mm_req_doc_ranges:
            raise CannotServe("the model attends to later tokens.")
        return EngineStep.of(
            batch.query_start_loc_cpu[: requests + 1].tolist(),
            batch.seq_lens[:requests],
            batch.block_table_tensor[:requests, : -(-batch.max_seq_len // PAGE_TOKENS)],
            batch.slot_mapping,
            has_kernels(self.device),
        )


class SixBitAttention(AttentionImpl):
    compared: ClassVar[set[tuple[int, int, int]]] = set()

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        **extras: Any,
    ) -> None:
        self.num_heads, self.head_size, self.scale, self.num_kv_heads = num_heads, head_size, scale, num_kv_heads
        self.kv_cache_dtype, self.config = kv_cache_dtype, get_current_vllm_config()
        self.context = self.config.model_config.max_model_len
        unsupported = {
            "ALiBi": alibi_slopes is not None,
            "a sliding window": sliding_window,
            "a soft cap on its scores": logits_soft_cap,
            "an encoder": attn_type != "decoder",
            "layers that share a cache": kv_sharing_target_layer_name,
            f"heads of {head_size} channels": head_size not in HEAD_DIMS,
            **{f"attention with `{name}`": value is not None for name, value in extras.items()},
        }
        if cause := next((name for name, applies in unsupported.items() if applies), None):
            raise CannotServe(f"the model has {cause}.")
        if self.context > (scales()["context"] or 0):
            raise CannotServe(f"the scales were not calibrated for a context of {self.context:,}.")

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Load the layer's scales, and check the kernels on its shape."""
        layers, device = self.config.compilation_config.static_forward_context, self.config.device_config.device
        name = next(name for name, layer in layers.items() if getattr(layer, "impl", None) is self)
        if (measured := scales()["layers"].get(str(extract_layer_index(name)))) is None:
            raise CannotServe(f"the scales have no layer {name}.")
        ranks = get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size()
        self.cache = SixBitLayer(measured, self.num_kv_heads, self.head_size, *ranks, device)
        if has_kernels(device) and (shape := (self.num_heads, self.num_kv_heads, self.head_size)) not in self.compared:
            compare_kernels(self.cache, self.num_heads, act_dtype, device)
            self.compared.add(shape)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: EngineStep | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        cache = self.cache
        if attn_metadata is None:  # vLLM is measuring its peak memory, in which a long prefill's must count
            size = torch_path.scratch_bytes(query, self.context, cache.heads)
            torch.empty(size, dtype=torch.uint8, device=query.device)
            return output.zero_()
        if kv_cache.dtype != torch.uint8 or kv_cache.shape[1:] != cache.page_shape(kv_cache.shape[2]):
            raise CannotServe(f"vLLM made a pool of {kv_cache.dtype} in the shape {list(kv_cache.shape)}.")
        cache.append(kv_cache, attn_metadata, key, value)
        cache.attend(kv_cache, attn_metadata, query, self.scale, output)
        pool_log.add(layer.layer_name, kv_cache, 2 * cache.heads * cache.dim)
        return output


class PoolLog:
    """Logs the size of a token in the tensors that the engine allocated, once every layer has used its own."""

    def __init__(self) -> None:
        self.layers: dict[str, tuple[int, int]] = {}  # a token's values and bytes
        self.due = 0.0

    def add(self, name: str, pool: torch.Tensor, values: int) -> None:
        if name not in self.layers:
            self.layers[name] = values, pool[0].nbytes // pool.shape[2]
        if len(self.layers) == len(scales()["layers"]) and time.monotonic() >= self.due:
            self.due = time.monotonic() + REPORT_EVERY_S
            values, size = map(sum, zip(*self.layers.values(), strict=True))
            path = "the Triton kernels, which matched the torch path" if SixBitAttention.compared else "the torch path"
            line = f"{IN_USE}: a token's {values} values take {size} bytes of the pool, on {path}\n"
            sys.stderr.write(line)  # a logger's level could hide it from the check


pool_log = PoolLog()
