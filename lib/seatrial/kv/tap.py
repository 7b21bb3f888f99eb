"""Running a model with a tap on what it writes to its cache: K after RoPE, and V."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin, DynamicCache

from seatrial.base.errors import BadInput
from seatrial.kv.corpus import Window
from seatrial.models.scales import SIDES

Place = tuple[int, str]  # a layer, and its k or v
Tap = Callable[[Place, torch.Tensor], torch.Tensor]  # float32, by KV head, token and channel. It returns what to cache


class TappedCache(DynamicCache):  # type: ignore[misc]
    """A cache that taps each write. Only attention layers call `update`, so a hybrid's other layers are never seen."""

    def __init__(self, config: Any, tap: Tap) -> None:
        super().__init__(config=config)
        self._tap = tap
        self.was_written = False

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        self.was_written, cached = True, []
        for side, states in zip(SIDES, (key_states, value_states), strict=True):
            if not states.isfinite().all():
                raise BadInput(f"Layer {layer_idx} gave a NaN or an infinity in {side.upper()}. The model is damaged.")
            cached.append(self._tap((layer_idx, side), states[0].float()).to(states.dtype)[None])
        return super().update(*cached, layer_idx, *args, **kwargs)


class QueryTap(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """While it is entered, `seen` gets Q of each call of PyTorch's attention, by head, token and channel."""

    def __init__(self, seen: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self._seen = seen

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.scaled_dot_product_attention and args:
            self._seen(args[0][0].float())
        return function(*args, **kwargs or {})


@torch.inference_mode()  # type: ignore[untyped-decorator]
def run(model: Any, window: Window, tap: Tap, scored: int | list[int] = 1) -> torch.Tensor:
    """Return the logits at the `scored` positions, or at that many, evenly spread and ending with the last."""
    parameters = inspect.signature(model.forward).parameters
    no_attention = BadInput("This model keeps no attention cache, so there is nothing to calibrate.")
    # transformers is renaming this argument.
    if not (name := next((candidate for candidate in ("cache", "past_key_values") if candidate in parameters), None)):
        raise no_attention
    count, cache = len(window.tokens), TappedCache(model.config, tap)
    if isinstance(scored, list):
        kept = torch.tensor(scored)
    else:
        kept = torch.linspace(count - 1, 0, min(scored, count), dtype=torch.float64).round().long().flip(0)
    if cache.layers and not any(isinstance(layer, CacheLayerMixin) for layer in cache.layers):
        raise no_attention
    logits = model(
        input_ids=torch.tensor([window.tokens], device=model.device),
        position_ids=torch.tensor([window.positions], device=model.device),
        use_cache=True,
        logits_to_keep=kept.to(model.device),
        **{name: cache},
    ).logits[0]
    if not cache.was_written:
        raise no_attention
    if not logits.amax(-1).isfinite().all():  # softmax would give NaN, and the KL of that counts as 0
        raise BadInput("The model gave infinite or NaN logits. It is damaged.")
    return logits
