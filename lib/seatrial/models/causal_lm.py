"""Loading a Hugging Face language model. Importing this needs the `train` extra."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jinja2
import torch
import transformers

from seatrial.base.errors import BadInput, CouldNotRun, first_line
from seatrial.models.chat_turns import Message
from seatrial.models.checkpoint import Checkpoint

logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # peft imports it, and it warns of kernels that go unused


def choose_device(name: str = "") -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise BadInput(f"--device: cannot use {name or 'the GPU'}: {_as_sentence(error)} Try --device cpu.") from None
    return device


def versions(device: torch.device) -> dict[str, str]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return {"torch": str(torch.__version__), "transformers": transformers.__version__, "device": name}


def load_tokenizer(checkpoint: Checkpoint, *, trust_remote_code: bool = False) -> Any:
    with _explained(checkpoint):
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=trust_remote_code)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # without its files, the library makes up an empty one
        raise BadInput(f"{checkpoint.folder}: it has no tokenizer. Copy the model's tokenizer files into it.")
    return tokenizer


def load_model(checkpoint: Checkpoint, device: torch.device, *, trust_remote_code: bool = False, **options: Any) -> Any:
    """Load the model: in float32 on a CPU, and in the checkpoint's own type on a GPU."""
    with _explained(checkpoint):
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            dtype=torch.float32 if device.type == "cpu" else "auto",
            device_map={"": device},
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            **options,
        )
    if missing := sorted(found["missing_keys"]):  # the library would fill them with random numbers
        raise BadInput(f"{checkpoint.name}: not a whole language model, since it lacks {missing[0]}.")
    return model.eval()


def render_chat(tokenizer: Any, messages: Sequence[Message], **options: Any) -> str:
    """Apply the model's chat template. If that rejects a system turn, its text opens the first user turn."""
    try:
        return str(tokenizer.apply_chat_template(list(messages), tokenize=False, **options))
    except (jinja2.TemplateError, TypeError) as error:
        if [turn["role"] for turn in messages[:2]] != ["system", "user"]:
            raise ValueError(f"the model's chat template refuses it: {_as_sentence(error)}") from None
    system, user, *rest = messages
    return render_chat(tokenizer, [user | {"content": f"{system['content']}\n\n{user['content']}"}, *rest], **options)


@contextmanager
def enough_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            raise CouldNotRun(f"Out of memory. {remedy}") from None
        raise


@contextmanager
def _explained(checkpoint: Checkpoint) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with enough_memory("Stop the live lanes, or use a larger machine."):
            yield
    except CouldNotRun:
        raise
    except Exception as error:  # a model's loading code may raise anything
        remedy = " It needs --trust-remote-code." if "trust_remote_code" in str(error) else ""
        raise BadInput(f"{checkpoint.name}: transformers cannot load it: {_as_sentence(error)}{remedy}") from None


def _as_sentence(error: Exception) -> str:
    return first_line(error)[:300].rstrip(".") + "."
