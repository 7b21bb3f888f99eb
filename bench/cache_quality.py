"""What each cache format costs over a model's whole context, on text that the calibration never saw."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.cache_texts import read_texts
from bench.calibration import MODELS
from bench.measure import at_most
from seatrial.base import paths
from seatrial.kv import scoring, tap
from seatrial.kv.corpus import Window
from seatrial.kv.formats import formats
from seatrial.kv.peer_formats import peer_formats
from seatrial.models import causal_lm
from seatrial.models.checkpoint import Checkpoint
from seatrial.models.scales import read_scales
from seatrial.scripts.kv_calibrate import CalibrateOptions, kv_calibrate

CONTEXT, SCORED, BLOCK, RESAMPLES = 8192, 1024, 64, 4000
PLACES = {"start": range(SCORED), "end": range(CONTEXT - SCORED, CONTEXT)}
COMPARED = ("e2m3", "e2m3-unrotated", "int8", "q8_0", "q5_1", "q4_0")
TARGET = 1.1


@dataclass
class Case:
    model: str
    kind: str
    place: str
    kl: dict  # by format, then by position

    def ratio(self, name="e2m3"):
        return float(self.kl[name].sum() / self.kl["fp8"].sum())

    def interval(self):
        """Return the ratio's 95% interval, by resampling blocks of neighbouring positions."""
        ours, fp8 = (self.kl[name].reshape(-1, BLOCK).sum(1) for name in ("e2m3", "fp8"))
        drawn = np.random.default_rng(0).integers(len(ours), size=(RESAMPLES, len(ours)))
        return np.quantile(ours[drawn].sum(1) / fp8[drawn].sum(1), [0.025, 0.975]).tolist()


def measure_text(model, tokens, forms):
    """Return each format's KL at each scored position, by place. Every token's K and V go through the format."""
    assert len(tokens) == CONTEXT, f"the text has only {len(tokens)} tokens"
    window, scored = Window(tokens), [at for positions in PLACES.values() for at in positions]
    reference = tap.run(model, window, lambda _, values: values, scored)
    kl = {
        name: scoring.kl_by_position(reference, tap.run(model, window, form.round_trip, scored)).cpu().numpy()
        for name, form in forms.items()
    }
    return {place: {name: kl[name].reshape(-1, SCORED)[at] for name in kl} for at, place in enumerate(PLACES)}


def measure_model(size, texts):
    """Yield the cases of each kind's first text, in every format, paired with its second, in fp8 and e2m3."""
    checkpoint, device = Checkpoint.find(MODELS[size]), causal_lm.choose_device()
    with tempfile.TemporaryDirectory(dir=paths.cache()) as out:
        scales = read_scales(kv_calibrate(MODELS[size], Path(out), options=CalibrateOptions(CONTEXT)).scales)
    known = formats(scales, device, with_unrotated=True) | peer_formats({64})
    model, tokenizer = causal_lm.load_model(checkpoint, device), causal_lm.load_tokenizer(checkpoint)
    for kind, pair in texts.items():
        first, second = (
            measure_text(model, tokenizer.encode(text)[:CONTEXT], {name: known[name] for name in ("fp8", *names)})
            for text, names in zip(pair, (COMPARED, ["e2m3"]), strict=True)
        )
        for place in PLACES:
            cases = Case(size, kind, place, first[place]), Case(size, kind, place, second[place])
            print(table_row(*cases), flush=True)
            yield cases


def table_row(first, second):
    return {
        "Case": f"{first.model}, {first.kind}, {first.place}",
        "fp8's KL": f"{first.kl['fp8'].mean():.4f}",
        "e2m3, second text": f"{second.ratio():.2f}",
        **{name: f"{first.ratio(name):.2f}" for name in COMPARED},
    }


def against_fp8():
    """The scales are from the default text, with `--context 8192`. The error is the KL from the unquantized model, over
    the first and the last 1,024 positions of 8,192, on two texts each of news, source code and chat. The interval is
    from resampling blocks of 64 positions."""
    texts = read_texts(Checkpoint.find(MODELS["360M"]))
    for size in MODELS:
        pairs = list(measure_model(size, texts))
        cases = [case for pair in pairs for case in pair]
        worst = max(cases, key=Case.ratio)
        low, high = worst.interval()
        yield at_most(
            f"e2m3.{size}",
            f"6-bit cache on SmolLM2-{size}",
            worst.ratio(),
            TARGET,
            "at worst {value:.2f} times fp8's error (target: at most {target:g}; 95% interval {low:.2f} to {high:.2f}),"
            " at the {place} of {kind}. The median of {count} cases is {median:.2f}",
            low=low,
            high=high,
            place=worst.place,
            kind=worst.kind,
            count=len(cases),
            median=float(np.median([case.ratio() for case in cases])),
            rows=[table_row(*pair) for pair in pairs],
        )


BENCHMARKS = [against_fp8]
