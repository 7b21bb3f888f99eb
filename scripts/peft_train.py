"""Train a LoRA or QLoRA adapter on the assistant's turns of an export.

    python scripts/peft_train.py --base HuggingFaceTB/SmolLM2-135M-Instruct --data data --out adapter
    accelerate launch -m seatrial.scripts.peft_train --base ./my-model --data data --out adapter --qlora

The same command resumes a run that was killed. It needs the `train` extra.
"""

from __future__ import annotations

import math
import statistics
import sys
import time
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seatrial.adapt import data
from seatrial.adapt.request import TRAIN_MODULES, TrainSettings
from seatrial.base import extras
from seatrial.base.console import say
from seatrial.base.errors import BadInput
from seatrial.base.files import locked_folder, read_json, write_json
from seatrial.base.tables import clock
from seatrial.base.verdict import Check, passes_if
from seatrial.cli import command
from seatrial.evidence.writer import INDENT, Evidence, Recorded
from seatrial.models import adapter_folder as folder
from seatrial.models.checkpoint import Checkpoint

if TYPE_CHECKING:
    from seatrial.adapt.labels import Example
    from seatrial.adapt.training import Trainer

CHECKPOINT = "checkpoint.pt"
SHOWN_ROWS, SCORED_ROWS, REPORT_S, CURVE_POINTS = 5, 256, 10, 200


@dataclass(frozen=True)
class TrainOptions:
    revision: str | None = None
    checkpoint_every: int = 20
    replace: bool = False
    device: str = ""
    trust_remote_code: bool = False


@dataclass
class Labels(command.Result):
    examples: list[str]

    def text(self) -> str:
        return "\n\n".join([*self.examples, "The loss is taken on what is inside ⟦ ⟧."])


@dataclass
class Trained(Recorded):
    adapter: str | None
    steps: int
    train_loss: float | None  # over the last tenth of the steps
    heldout_loss: float | None


@dataclass
class TrainingRecord:
    model: str
    base: str
    data: str
    settings: TrainSettings
    adapter: str | None
    steps: int
    train_loss: float | None
    heldout_loss: float | None
    loss_curve: list[tuple[int, float]] = field(default_factory=list)  # by step: the mean since the point before


def show_labels(base: str, rows: Path, settings: TrainSettings, options: TrainOptions) -> Labels:
    extras.require("train", "torch", "transformers")
    from seatrial.adapt import network

    checkpoint = Checkpoint.find(base, options.revision)
    labeller = network.load_labeller(checkpoint, settings.max_tokens, trust_remote_code=options.trust_remote_code)
    first = islice(data.read_rows(rows / data.TRAIN), SHOWN_ROWS)
    return Labels([labeller.shown(example) for row in first for example in labeller.examples(row)])


def peft_train(
    base: str, rows: Path, out: Path, settings: TrainSettings | None = None, options: TrainOptions | None = None
) -> Trained:
    """Train an adapter. Under `accelerate launch`, only the first process writes and returns. The others exit."""
    settings, options = settings or TrainSettings(), options or TrainOptions()
    extras.require("train", *TRAIN_MODULES)
    data_hash, checkpoint = data.data_hash(rows), Checkpoint.find(base, options.revision)
    inputs = {"model": checkpoint.name, "base": checkpoint.fingerprint, "data": data_hash, "settings": asdict(settings)}
    if out.resolve() == checkpoint.folder.resolve() or out.is_file():
        raise BadInput(f"--out: {out} is a file, or the model's own folder. Choose another.")
    train_rows = list(data.read_rows(rows / data.TRAIN))
    if not train_rows:
        raise BadInput(f"{rows / data.TRAIN}: it has no rows. Export more, or lower --heldout-share.")
    resumes = _can_resume(out, inputs, options.replace)

    import accelerate

    from seatrial.adapt import network, training
    from seatrial.models import causal_lm

    device = causal_lm.choose_device(options.device)
    world, trust = accelerate.PartialState(cpu=device.type == "cpu"), {"trust_remote_code": options.trust_remote_code}
    device = world.device if world.num_processes > 1 and device.type != "cpu" else device
    labeller = network.load_labeller(checkpoint, settings.max_tokens, **trust)
    examples = [example for row in train_rows for example in labeller.examples(row)]
    heldout_rows = islice(data.read_rows(rows / data.HELD_OUT), SCORED_ROWS) if (rows / data.HELD_OUT).exists() else []
    heldout = [example for row in heldout_rows for example in labeller.examples(row)]
    model = network.load_base(checkpoint, device, qlora=settings.qlora, **trust)
    model = training.with_lora(model, settings.rank, settings.alpha or 2 * settings.rank, settings.seed)
    steps = math.ceil(settings.epochs * math.ceil(len(examples) / settings.batch_size))
    trainer = training.Trainer(model, examples, settings.lr, settings.batch_size, steps, settings.seed)
    if resumes:
        trainer.resume(out / CHECKPOINT)
    world.wait_for_everyone()
    if not world.is_main_process:
        all(map(math.isfinite, trainer.run(world)))
        sys.exit(0)

    versions = causal_lm.versions(device) | {name: version(name) for name in ("peft", "accelerate")}
    versions |= {"bitsandbytes": version("bitsandbytes")} if settings.qlora else {}
    metrics = {"version": 1, "status": "running", **inputs, "versions": versions, "processes": world.num_processes}
    metrics |= {"rows": len(train_rows), "tokens": network.learnt_count(examples), "steps": steps}
    out.mkdir(parents=True, exist_ok=True)
    with (
        locked_folder(out),
        Evidence("train", checkpoint.name) as evidence,
        causal_lm.enough_memory(network.OUT_OF_MEMORY),
    ):
        if not resumes:  # an earlier adapter stays until this one is whole
            (out / CHECKPOINT).unlink(missing_ok=True)
        metrics["resumed_at"] = len(trainer.losses) or None
        write_json(out / folder.METRICS, metrics)
        with evidence.step("train"):
            evidence.add_versions(versions)
            evidence.note(f"{len(train_rows):,} rows, {steps:,} steps, starting at step {len(trainer.losses) + 1:,}")
            thinking = sum(any("reasoning_content" in turn for turn in row.messages) for row in train_rows)
            if thinking and not labeller.reasoning_key:
                evidence.note(f"Warning: the model's chat template leaves out the reasoning of {thinking:,} rows.")
            is_sound = _train(trainer, world, out, metrics, options.checkpoint_every)
        figures: dict[str, Any] = dict.fromkeys(["adapter", "train_loss", "heldout_loss"])
        figures["steps"] = len(trainer.losses)
        detail = f"the loss or its gradient was not a number at step {len(trainer.losses)}. Lower --lr"
        if is_sound:
            with evidence.step("save"):
                figures |= _save(trainer, out, checkpoint.name, train_rows, heldout)
            detail = f"from {trainer.losses[0]:.3f} to {figures['train_loss']:.3f}. Only eval_gate says if it is better"
        evidence.add_check(Check("loss", passes_if(is_sound), detail))
        losses = [loss for loss in trainer.losses if math.isfinite(loss)]
        write_json(
            out / folder.METRICS, metrics | figures | {"status": "done" if is_sound else "diverged", "losses": losses}
        )
        (out / CHECKPOINT).unlink(missing_ok=True)
        made_from = (checkpoint.name, checkpoint.fingerprint, data_hash, settings)
        evidence.attach(TrainingRecord(*made_from, **figures, loss_curve=_curve(losses)), "training")
        recorded = evidence.finish(
            f"Adapter {figures['adapter']} is in {out}." if is_sound else "No adapter was written."
        )
    return Trained(**vars(recorded), **figures)


def _train(trainer: Trainer, world: Any, out: Path, metrics: dict[str, Any], checkpoint_every: int) -> bool:
    began = reported = time.monotonic()
    for taken, loss in enumerate(trainer.run(world), 1):
        step, now = len(trainer.losses), time.monotonic()
        if not math.isfinite(loss):
            return False
        if step % checkpoint_every == 0:
            trainer.save_checkpoint(out / CHECKPOINT)
            write_json(out / folder.METRICS, metrics | {"losses": trainer.losses})
        if taken == 1 or now - reported > REPORT_S:
            left, reported = clock((now - began) / taken * (trainer.steps - step)), now
            say(f"{INDENT}step {step:,} of {trainer.steps:,}: loss {loss:.3f}, {left} left")
    return True


def _save(
    trainer: Trainer, out: Path, base_name: str, train_rows: list[data.ChatRow], heldout: list[Example]
) -> dict[str, Any]:
    """Write the adapter and the list of what it was trained on. Return its hash and its final losses."""
    from seatrial.adapt import network

    keys = {key for row in train_rows for key in (row.key, row.source_key)}
    write_json(out / folder.TRAINED, {"version": 1, "keys": sorted(keys)})
    trainer.save_adapter(out, base_name)
    heldout_loss = sum(network.scored(trainer.model.eval(), heldout)) / (network.learnt_count(heldout) or math.nan)
    return {
        "adapter": folder.AdapterFolder.read(out).hash,
        "train_loss": statistics.fmean(trainer.losses[-math.ceil(trainer.steps / 10) :]),
        "heldout_loss": heldout_loss if math.isfinite(heldout_loss) else None,
    }


def _curve(losses: list[float]) -> list[tuple[int, float]]:
    stride = math.ceil(len(losses) / CURVE_POINTS) or 1
    stretches = ((at, losses[at : at + stride]) for at in range(0, len(losses), stride))
    return [(at + len(stretch), round(statistics.fmean(stretch), 4)) for at, stretch in stretches]


def _can_resume(out: Path, inputs: dict[str, Any], replace: bool) -> bool:
    earlier = read_json(out / folder.METRICS, 256) if (out / folder.METRICS).exists() else {}
    differing = [key for key in ("base", "data", "settings") if earlier.get(key) != inputs[key]]
    if differing and not replace and any((out / name).exists() for name in (CHECKPOINT, folder.WEIGHTS)):
        raise BadInput(f"--out: {out} holds a run with other {differing[0]}. Choose another folder, or add --replace.")
    return not differing and (out / CHECKPOINT).exists()


def main(argv: list[str] | None = None) -> int:
    parser, number = command.parser(__doc__, "qlora", "device", "trust-remote-code"), command.number
    parser.add_argument("--base", required=True, help="A Hugging Face repository, or a folder.")
    parser.add_argument("--revision", help="The repository's branch, tag or commit.")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="The output of export_leg_corpus.")
    parser.add_argument("--out", type=Path, metavar="DIR")
    setting = partial(command.option, parser, TrainSettings)
    setting("rank", number(int, 1, 512), command.HELP["rank"])
    parser.add_argument("--alpha", type=number(int, 1, 4096), default=0, help="Default: twice the rank.")
    setting("lr", number(float, 0, 1), command.HELP["lr"])
    setting("epochs", number(float, 1e-6, 1000), command.HELP["epochs"])
    setting("batch_size", number(int, 1), "Rows in a step, over all GPUs.")
    setting("max_tokens", number(int, 16), command.HELP["max-tokens"])
    setting("seed", number(int, 0, 2**32), command.HELP["seed"])
    command.option(parser, TrainOptions, "checkpoint_every", number(int, 1), "The steps between two checkpoints.")
    parser.add_argument("--replace", action="store_true", help="Discard a different run that is in --out.")
    parser.add_argument(
        "--show-labels", action="store_true", help="Print what is learnt from the first rows, and stop."
    )
    args = parser.parse_args(argv)
    settings, options = command.options(TrainSettings, args), command.options(TrainOptions, args)
    if args.show_labels:
        return command.run(lambda: show_labels(args.base, args.data, settings, options), args.json)
    if args.out is None:
        parser.error("the following arguments are required: --out")
    return command.run(lambda: peft_train(args.base, args.data, args.out, settings, options), args.json)


if __name__ == "__main__":
    raise SystemExit(main())
