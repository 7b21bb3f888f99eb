"""How often the A/B rule is wrong, and what the report costs."""

import os
import random
import sys
import tempfile
from statistics import fmean
from unittest.mock import patch

from bench.measure import at_least, at_most, wall_s
from seatrial.base.files import utc_now
from seatrial.base.verdict import Check
from seatrial.box.sampler import Samples
from seatrial.evidence.record import Step
from seatrial.evidence.writer import Evidence
from tests.support.simulation import shares

RUNS = 4000


def simulated_abs():
    """4,000 seeded runs of the whole procedure, early stopping included: two deciding metrics, 10% noise on each arm
    in each round, a drift of 1% a turn, 4 to 8 rounds. The simple rule, on the same data, is
    "10% better on two samples"."""
    for name, label, bound, target, truth in (
        ("equal_arms", "A/Bs that adopt an arm that is no better", at_most, 5, {}),
        ("gain_of_30_percent", "A/Bs that adopt an arm that is 30% better", at_least, 90, {"gain": 0.3}),
        ("three_equal_challengers", "A/Bs that adopt one of three equal challengers", at_most, 5, {"challengers": 3}),
    ):
        adopted, plain, rounds = shares(RUNS, **truth)
        sentence = (
            f"{adopted:.1%} (target: {bound.__name__.replace('_', ' ')} {target}%), in {fmean(rounds):.1f} rounds. "
        )
        sentence += f"The simple rule adopts {plain:.0%}"
        yield bound(
            f"ab.{name}", label, 100 * adopted, target, sentence, plain_rule=100 * plain, mean_rounds=fmean(rounds)
        )


def noise_that_lasts_a_boot():
    """As above with equal arms, but half of the variance lasts as long as a boot, which two rounds share. The rule
    does not model that, so the target is only twice its promise."""
    adopted, plain, _ = shares(RUNS, per_boot=0.5)
    yield at_most(
        "ab.equal_arms_noisy_boots",
        "A/Bs that adopt an equal arm, with noisy boots",
        100 * adopted,
        10,
        "{value:.1f}% (target: at most {target:g}%), against {plain_rule:.0f}% for the simple rule",
        plain_rule=100 * plain,
    )


def large_report():
    """The whole `report` command on 1,000 made-up rollouts, each with 10 steps, 20 checks and 512 samples."""
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, SEATRIAL_EVIDENCE=f"{scratch}/evidence"):
        with patch("seatrial.evidence.writer.say"), patch("seatrial.evidence.provenance.commit", return_value=None):
            for number in range(1000):
                evidence = Evidence("rollout", f"shape-{number}")
                evidence.run.steps = [Step("boot", "chat", utc_now(), 9.5)] * 10
                timeline = [(at, rng.randrange(2000, 9000), rng.uniform(50, 90), 40.0) for at in range(512)]
                evidence.attach(Samples("os", timeline=timeline), "samples")
                for each in range(20):
                    evidence.add_check(Check(f"chat.check.{each}", "pass", "recalled from 1000 tokens, cold, in 7 s"))
                evidence.finish("Live.")
        yield at_most(
            "report.thousand_runs",
            "Report of 1,000 runs",
            wall_s([sys.executable, "-m", "seatrial", "report"]),
            10,
            "{value:.1f} s (target: at most {target:g})",
        )


BENCHMARKS = [simulated_abs, noise_that_lasts_a_boot, large_report]
