"""Measure a model's KV-cache scales, score each cache format on held-out text, and write what vLLM loads.

    python scripts/kv_calibrate.py --model HuggingFaceTB/SmolLM2-135M-Instruct --out scales
    python scripts/kv_calibrate.py --model ./my-model --text a.jsonl --heldout b.jsonl --context 32768 --out scales

It needs the `train` extra. A lane takes the result as `kv_scales = "./scales"`.
"""

from __future__ import annotations

import argparse
import filecmp
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seatrial.base import extras, paths
from seatrial.base.console import Elapsed
from seatrial.base.errors import BadInput
from seatrial.base.files import write_whole
from seatrial.base.tables import table
from seatrial.base.verdict import Check, overall, passes_if
from seatrial.cli import command
from seatrial.evidence.writer import Evidence, Recorded
from seatrial.models import overlay
from seatrial.models.checkpoint import Checkpoint
from seatrial.models.scales import FILE, MJOLNIR_FILE, Layer, Mjolnir, Scales, read_either

if TYPE_CHECKING:
    from seatrial.kv.corpus import Window

WRITTEN = ("fp8-calibrated", "e2m3")  # the other formats are only for comparison
DEFAULT_CONTEXT = 2048
CALIBRATION_PLACES, HELD_OUT_PLACES = 16, 2  # how often a short text is run, to reach the context's end


@dataclass(frozen=True)
class CalibrateOptions:
    context: int = 0
    max_tokens: int = 262_144
    max_kl: float = 0.1
    revision: str | None = None
    served_model: str = ""
    imported: Path | None = None
    device: str = ""
    trust_remote_code: bool = False
    compare: bool = False


@dataclass
class CalibrationRecord:
    tokens: int
    heldout_tokens: int
    context: int
    formats: dict[str, dict[str, Any]]
    fingerprint: str


@dataclass
class Calibrated(Recorded):
    model: str
    tokens: int
    heldout_tokens: int
    context: int
    formats: dict[str, dict[str, Any]]
    scales: Path
    overlay: Path | None

    def text(self) -> str:
        return f"{scores_table(self.formats)}\n{super().text()}"


def kv_calibrate(
    model: str,
    out: Path,
    text: Path | None = None,
    heldout: Path | None = None,
    options: CalibrateOptions | None = None,
) -> Calibrated:
    options = options or CalibrateOptions()
    extras.require("train", "torch", "transformers", "accelerate")
    for path in filter(None, (text, heldout)):
        if not path.is_file():  # a pipe could not be read twice
            raise BadInput(f"{path}: no such file.")
    if text and heldout and filecmp.cmp(text, heldout, shallow=False):
        raise BadInput(f"{heldout}: it is the same as --text, so nothing would be held out. Give other text, or none.")
    given = options.imported / FILE if options.imported and options.imported.is_dir() else options.imported
    imported = read_either(given) if given else None
    measured = Checkpoint.find(model, options.revision)
    served = Checkpoint.find(options.served_model) if options.served_model else measured
    _require_usable(out, measured, served, given)
    calibrated_to = imported.context if isinstance(imported, Scales) else None
    context, fingerprint = _context(measured, options.context, calibrated_to or DEFAULT_CONTEXT), served.fingerprint
    # Imported scales hold only as far as they were both calibrated and scored.
    proven_context = (calibrated_to and min(calibrated_to, context)) if imported else context

    from seatrial.kv import calibration, corpus, formats, peer_formats, scoring
    from seatrial.models import causal_lm

    device, trust = causal_lm.choose_device(options.device), {"trust_remote_code": options.trust_remote_code}
    text = text or paths.packaged("sample_text.txt")
    texts = corpus.Corpus(causal_lm.load_tokenizer(measured, **trust), text, heldout, context, options.max_tokens)
    tokens = imported.tokens if imported else sum(len(window.tokens) for window in texts.calibration())
    heldout_tokens = sum(len(window.tokens) for window in texts.heldout)
    network = causal_lm.load_model(measured, device, **trust)
    shapes = calibration.cache_shapes(network)

    with Evidence("calibrate", served.name) as evidence, causal_lm.enough_memory("Lower --context."):
        with evidence.step("calibrate"), Elapsed("calibrating") as progress:
            evidence.add_versions(causal_lm.versions(device))
            evidence.note(
                f"{(given or text).name}: {tokens:,} tokens, {heldout_tokens:,} held out, context {context:,}"
            )
            if texts.is_cut:
                evidence.note("Only the start of the text is used. Shuffle it, or raise --max-tokens.")
            if texts.shared:
                evidence.note(f"{texts.shared} passages were left out, since they are in the held-out text too")
            if given and imported:
                layers = _layers_for_model(imported.layers, shapes, given)
            else:
                layers = calibration.calibrate(
                    network,
                    lambda: _with_progress(corpus.reaching(texts.calibration(), context, CALIBRATION_PLACES), progress),
                )
        scales = Scales(
            model=served.name,
            fingerprint=fingerprint,
            measured_on=measured.name,
            tokens=tokens,
            context=proven_context,
            max_kl=options.max_kl,
            kl={},
            layers=layers,
        )
        with evidence.step("score"), Elapsed("scoring") as progress:
            windows = _with_progress(corpus.reaching(texts.heldout, context, HELD_OUT_PLACES), progress)
            values = sum(heads * channels for heads, channels in shapes.values())
            own = formats.formats(scales, device, with_unrotated=options.compare)
            peers = peer_formats.peer_formats({dim for _, dim in shapes.values()}) if options.compare else {}
            scores = scoring.score(network, windows, {**own, **peers}, values)
            scales.kl = {name: score["kl"] for name, score in scores.items()}
            evidence.note(scores_table(scores), quiet=True)
            for name in WRITTEN:
                detail = f"{scales.kl[name]:.4f} on held-out text, and the limit is {options.max_kl:g}"
                evidence.add_check(Check(f"kl.{name}", passes_if(scales.kl[name] <= options.max_kl), detail))
        made, is_kept = None, overall(evidence.checks) == "fail" and (out / FILE).exists()
        if not is_kept:
            with evidence.step("write"):
                made = _write(out, served, scales, evidence)
        evidence.attach(record := CalibrationRecord(tokens, heldout_tokens, context, scores, fingerprint))
        recorded = evidence.finish(f"The {'earlier scales are still' if is_kept else 'scales are'} in {out}.")
    figures = {name: value for name, value in vars(record).items() if name != "fingerprint"}
    return Calibrated(**vars(recorded), model=served.name, **figures, scales=out / FILE, overlay=made)


def scores_table(scores: dict[str, dict[str, Any]]) -> str:
    rows = [
        [
            name,
            f"{score['kl']:.4f}",
            f"{score['top1']:.1%}",
            f"{score['saturation']:.3%}",
            score["bytes_per_token"],
            ", ".join(
                f"{worst['side'].upper()}{worst['layer']} {worst['error']:.1%}" for worst in score["worst_layers"]
            ),
        ]
        for name, score in scores.items()
    ]
    return table(["format", "KL", "top-1", "saturated", "bytes/token", "worst layers, by relative error"], rows)


def _require_usable(out: Path, measured: Checkpoint, served: Checkpoint, imported: Path | None) -> None:
    for model in (measured.folder.resolve(), served.folder.resolve()):
        if out.resolve().is_relative_to(model) or model.is_relative_to((out / "overlay").resolve()):
            raise BadInput(f"--out: {out} overlaps the model's own folder, which is never touched. Choose another.")
    foreign = [path for path in (out, *out.parents) if path.is_file()] + overlay.foreign_files(out / "overlay")
    if (out / FILE).exists() and not isinstance(read_either(out / FILE), Scales):
        foreign.append(out / FILE)
    if imported and imported.resolve() == (out / MJOLNIR_FILE).resolve():
        foreign.append(imported)
    if foreign:
        raise BadInput(f"--out: {foreign[0]} is in the way, and would be lost. Choose another folder.")
    if differs := served is not measured and served.unlike(measured):
        raise BadInput(f"--served-model: its {differs} differs, so it is not a quantized copy of {measured.name}.")


def _context(checkpoint: Checkpoint, asked: int, usual: int) -> int:
    config = checkpoint.text_config
    window = config.get("max_position_embeddings") or config.get("n_positions") or asked or usual
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    window = max(window, int(rope.get("factor", 1) * rope.get("original_max_position_embeddings", 0)))
    if asked > window:
        raise BadInput(f"--context: {checkpoint.name} has a window of {window:,} tokens. Ask for that or less.")
    return asked or min(usual, int(window))


def _layers_for_model(
    layers: dict[int, Layer], shapes: dict[tuple[int, str], tuple[int, int]], path: Path
) -> dict[int, Layer]:
    for (number, side), shape in shapes.items():
        if number not in layers or getattr(layers[number], side).shape != shape:
            raise BadInput(f"{path}: it has no {shape[0]} x {shape[1]} scales for layer {number}. Is it this model's?")
    return {number: layers[number] for number, _ in shapes}


def _with_progress(windows: Iterable[Window], progress: Elapsed) -> Iterator[Window]:
    label, tokens = progress.label.partition(",")[0], 0
    for window in windows:
        yield window
        tokens += len(window.tokens)
        progress.label = f"{label}, {tokens:,} tokens into this pass"


def _write(out: Path, served: Checkpoint, scales: Scales, evidence: Evidence) -> Path | None:
    write_whole(out / FILE, scales.model_dump_json())
    write_whole(out / MJOLNIR_FILE, Mjolnir.of(scales, overlay.vllm_layer_names(served, scales)).model_dump_json())
    overlay.remove_overlay(out / "overlay")
    try:
        overlay.write_overlay(served, scales, out / "overlay")
    except BadInput as error:
        evidence.add_check(Check("overlay", "inconclusive", f"none was written. {error}"))
        return None
    if doubt := overlay.doubt(served):
        evidence.add_check(Check("overlay", "inconclusive", doubt))
    return out / "overlay"


def make_parser() -> argparse.ArgumentParser:
    parser, number = command.parser(__doc__, "device", "trust-remote-code"), command.number
    parser.add_argument("--model", required=True, help="A Hugging Face repository, or a folder.")
    parser.add_argument("--revision", help="The repository's branch, tag or commit.")
    parser.add_argument("--text", type=Path, help="Plain text, or JSON Lines of text or messages. Default: a sample.")
    parser.add_argument("--heldout", type=Path, help="Text to score on. Default: each fourth passage of --text.")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="The folder for the scales.")
    parser.add_argument(
        "--context", type=number(int, 16, 2**24), default=0, help=f"Default: {DEFAULT_CONTEXT}, or that of --import."
    )
    command.option(parser, CalibrateOptions, "max_tokens", number(int, 64), "The most tokens of the text to use.")
    command.option(parser, CalibrateOptions, "max_kl", number(float, 0), "The most error that passes.")
    parser.add_argument("--served-model", default="", help="Write the scales for this quantized copy of --model.")
    parser.add_argument("--import", dest="imported", type=Path, metavar="FILE", help="Score these scales instead.")
    parser.add_argument("--compare", action="store_true", help="Score int8 and llama.cpp's cache types too.")
    return parser


def main(argv: list[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    options = command.options(CalibrateOptions, args)
    return command.run(lambda: kv_calibrate(args.model, args.out, args.text, args.heldout, options), args.json)


if __name__ == "__main__":
    raise SystemExit(main())
