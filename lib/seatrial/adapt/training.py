"""The LoRA training loop. Importing this needs the `train` extra.

A step's batch depends on the seed and the step alone. So a resumed run, or one on several GPUs, learns the same.
"""

import math
import pickle
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import accelerate
import numpy as np
import peft
import torch

from seatrial.adapt import network
from seatrial.adapt.labels import Example
from seatrial.base.errors import BadInput
from seatrial.base.files import replacing
from seatrial.models.adapter_folder import CONFIG, WEIGHTS

NOT_TEXT = re.compile(r"vision|visual|audio|multi_modal|lm_head")
WARM_UP_SHARE = 0.1


def with_lora(base: Any, rank: int, alpha: int, seed: int) -> Any:
    linear = [name for name, module in base.named_modules() if isinstance(module, torch.nn.Linear)]
    text = [name for name in linear if not NOT_TEXT.search(name)]
    if not text:
        raise BadInput("--base: it has no linear layers to adapt. Use a Llama, Qwen or Gemma model.")
    has_towers = any(NOT_TEXT.search(name) and "lm_head" not in name for name in linear)
    targets = text if has_towers else [name.rpartition(".")[2] for name in text]
    if base.device.type != "cpu":
        base.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets, task_type="CAUSAL_LM")
    return peft.get_peft_model(base, config).train()


class Trainer:
    def __init__(self, model: Any, examples: Sequence[Example], lr: float, batch: int, steps: int, seed: int) -> None:
        self.model, self.examples, self.lr, self.batch, self.steps, self.seed = model, examples, lr, batch, steps, seed
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, lr=lr, weight_decay=0)
        self.losses: list[float] = []

    def run(self, world: accelerate.PartialState) -> Iterator[float]:
        """Take the steps that are left, and yield the loss of each."""
        per_epoch = math.ceil(len(self.examples) / self.batch)
        for step in range(len(self.losses), self.steps):
            epoch, at = divmod(step, per_epoch)
            order = np.random.default_rng([self.seed, epoch]).permutation(len(self.examples))
            self.losses.append(
                self._step(step, [self.examples[i] for i in order[at * self.batch :][: self.batch]], world)
            )
            yield self.losses[-1]

    def save_checkpoint(self, path: Path) -> None:
        state = {"weights": [weight.detach() for weight in self.weights], "optimizer": self.optimizer.state_dict()}
        with replacing(path) as draft:
            torch.save(state | {"losses": self.losses}, draft)

    def resume(self, path: Path) -> None:
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except (RuntimeError, EOFError, pickle.UnpicklingError):
            raise BadInput(f"{path}: damaged. Delete it to train from the start.") from None
        for weight, saved in zip(self.weights, state["weights"], strict=True):
            weight.data.copy_(saved)
        self.optimizer.load_state_dict(state["optimizer"])
        self.losses = state["losses"]

    def save_adapter(self, out: Path, base_name: str) -> None:
        config, draft = self.model.active_peft_config, out / ".adapter.part"
        # A set's order and a folder's path would give equal adapters different hashes.
        config.target_modules, config.base_model_name_or_path = sorted(config.target_modules), base_name
        self.model.save_pretrained(draft, save_embedding_layers=False)
        for name in (WEIGHTS, CONFIG):
            with replacing(out / name) as whole:
                shutil.copyfile(draft / name, whole)
        shutil.rmtree(draft)

    def _step(self, step: int, batch: list[Example], world: accelerate.PartialState) -> float:
        own, count = batch[world.process_index :: world.num_processes], network.learnt_count(batch)
        total = torch.zeros(1, device=self.model.device)
        for weight in self.weights:
            weight.grad = torch.zeros_like(weight)
        for group in network.passes(own):
            loss = network.summed_losses(self.model, [own[i] for i in group]).sum() / count
            loss.backward()
            total += loss.detach()
        if world.num_processes > 1:  # summed by hand, since a short batch leaves some processes without a pass
            gradients = [total, *(weight.grad for weight in self.weights)]
            summed = accelerate.utils.reduce(torch.nn.utils.parameters_to_vector(gradients), "sum")
            torch.nn.utils.vector_to_parameters(summed, gradients)
        norm = torch.nn.utils.clip_grad_norm_(self.weights, 1.0)
        warm_steps = math.ceil(self.steps * WARM_UP_SHARE)
        share = min((step + 1) / warm_steps, (self.steps - step) / (self.steps - warm_steps + 1))
        self.optimizer.param_groups[0]["lr"] = self.lr * share
        self.optimizer.step()
        return float(total) if norm.isfinite() else math.nan
