"""The sizes of a model's cache: for each layer, for the whole model, and for one GPU of several."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

STATE_BYTES = 4  # recurrent states are float32 unless an engine is told otherwise
MAX_LAYERS = 2048
MAX_FIGURE = 2**31


@dataclass(frozen=True)
class LayerCache:
    kv_heads: int = 0
    head_values: int = 0  # a token, in one head's key and value
    window: int = 0  # 0: it keeps every token
    state_bytes: int = 0


@dataclass(frozen=True)
class Geometry:
    """A model's cache sizes in values, so that the cache's type can multiply them."""

    full_values: int = 0  # a token, over the layers that keep every token
    sliding_values: int = 0  # a token, over those that keep only a window
    window: int = 0
    state_bytes: int = 0  # a request, over Mamba and linear-attention layers
    is_latent: bool = False
    why_estimated: str = field(default="", compare=False)  # completes "an estimate, since ..."
    max_context: int | None = field(default=None, compare=False)
    layers: tuple[LayerCache, ...] = field(default=(), compare=False, repr=False)

    def __post_init__(self) -> None:
        reasons = [
            (self.why_estimated, self.why_estimated),
            (self.state_bytes, "engines pad and group the states of recurrent layers"),
            (self.sliding_values, "engines pad and group sliding-window layers"),
            (self.is_latent, "the layout of a latent (MLA) cache depends on the attention backend"),
        ]
        object.__setattr__(self, "why_estimated", next((reason for applies, reason in reasons if applies), ""))

    @property
    def is_plain(self) -> bool:
        """Whether there is a cache, and engines are known to allocate exactly this."""
        return self.full_values > 0 and not self.why_estimated

    def request_bytes(self, value_bytes: float, context: int, batch_tokens: int) -> tuple[int, int]:
        """Return the bytes for each token, and the fixed bytes of one request."""
        kept = min(self.window + batch_tokens, context)  # a window also holds the batch in progress
        return round(self.full_values * value_bytes), round(self.sliding_values * value_bytes * kept) + self.state_bytes

    def on_one_gpu(self, tensor_parallel: int, pipeline_parallel: int = 1) -> "Geometry":
        """Return the share of the fullest GPU under vLLM."""
        ranks, stages = max(tensor_parallel, 1), max(pipeline_parallel, 1)
        if ranks * stages == 1 or not (self.full_values or self.sliding_values or self.state_bytes):
            return self
        if not self.layers:
            gpus = stages if self.is_latent else ranks * stages
            return replace(
                self,
                full_values=_share(self.full_values, gpus),
                sliding_values=_share(self.sliding_values, gpus),
                state_bytes=_share(self.state_bytes, ranks * stages),
                why_estimated=self.why_estimated or "the number of KV heads is not known",
            )
        doubt = ""
        if any(layer.kv_heads % ranks and ranks % layer.kv_heads for layer in self.layers):
            doubt = f"the KV heads do not divide evenly among {ranks} GPUs"
        elif len(self.layers) % stages or (stages > 1 and len(set(self.layers)) > 1):
            doubt = f"the {stages} pipeline stages keep caches of different sizes"
        layers = [
            replace(layer, kv_heads=_share(layer.kv_heads, ranks), state_bytes=_share(layer.state_bytes, ranks))
            for layer in self.layers
        ]
        shares = [self.with_layers(stage) for stage in _pipeline_stages(layers, min(stages, len(layers)))]
        fullest = max(shares, key=lambda share: (share.full_values, share.sliding_values, share.state_bytes))
        return replace(fullest, why_estimated=self.why_estimated or doubt)

    def with_layers(self, layers: Sequence[LayerCache]) -> "Geometry":
        """Return a copy whose sizes are the sums over these layers."""
        return replace(
            self,
            full_values=sum(layer.kv_heads * layer.head_values for layer in layers if not layer.window),
            sliding_values=sum(layer.kv_heads * layer.head_values for layer in layers if layer.window),
            state_bytes=sum(layer.state_bytes for layer in layers),
            layers=tuple(layers),
        )


def of_decoder(layers: Sequence[LayerCache], window: int, is_latent: bool, context: int | None) -> Geometry:
    window = max((layer.window for layer in layers), default=0) or window
    geometry = Geometry(window=window, max_context=context).with_layers(layers)
    if not (geometry.full_values or geometry.sliding_values or geometry.state_bytes):
        raise ValueError("a decoder in which no layer keeps anything")
    return replace(geometry, is_latent=is_latent)


def figure(keys: Mapping[str, Any], *names: str, limit: int = MAX_FIGURE) -> int:
    """Return the first of these counts that is set, or 0. Raise ValueError if it is no count."""
    return next((count(keys[name], limit) for name in names if keys.get(name) not in (None, 0)), 0)


def count(value: Any, limit: int = MAX_FIGURE) -> int:
    if type(value) is not int or not 0 <= value <= limit:
        raise ValueError(f"not a count of at most {limit}")
    return value


def quoted(name: object) -> str:
    """Quote a name from a model's file, short and without control characters."""
    return ascii(str(name)[:40])


def _share(total: int, parts: int) -> int:
    return -(-total // parts)


def _pipeline_stages(layers: Sequence[LayerCache], stages: int) -> list[Sequence[LayerCache]]:
    """Split as vLLM does: spare layers go to the stages just before the last."""
    each, spare = divmod(len(layers), stages)
    sizes = [each] * (stages - spare - 1) + [each + 1] * spare + [each]
    return [layers[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]
