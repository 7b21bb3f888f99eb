import json
from pathlib import Path

import pytest

from seatrial.ab.rule import DecisionRule, Sample, judge, next_round
from seatrial.base.errors import BadInput
from seatrial.base.verdict import Finding
from seatrial.scripts.ab_judge import ab_judge, main, read_samples
from tests.support.simulation import shares

HEADER = "arm,round,metric,value,better\n"
# As lobes-cli published them for its Orin.
ORIN = HEADER + (
    "nvfp4,1,decode_tps,7.98,higher\nw4a16,1,decode_tps,7.53,higher\n"
    "nvfp4,2,decode_tps,7.72,higher\nw4a16,2,decode_tps,7.06,higher\n"
    "nvfp4,1,agentic_wall_s,119.1,lower\nw4a16,1,agentic_wall_s,118.3,lower\n"
)
WOBBLE = [0.99, 1.01, 0.995, 1.005]


def saved(text):
    Path("samples.csv").write_bytes(text.encode())
    return Path("samples.csv")


def rounds(ratios, metric="tps", better="higher", arm="b"):
    pairs = [(("a", 100), (arm, 100 * ratio)) for ratio in ratios]
    return [Sample(name, number, metric, value, better) for number, pair in enumerate(pairs) for name, value in pair]


def near(ratio, **keys):
    return rounds([ratio * each for each in WOBBLE], **keys)


def decided(samples, gates=None):
    return judge(samples, DecisionRule(["a", "b"], list(dict.fromkeys(each.metric for each in samples))), gates)


def test_the_orin_samples_do_not_adopt_w4a16(capsys):
    assert main([str(saved(ORIN)), "--arms", "nvfp4,w4a16", "--json"]) == 3
    result = json.loads(capsys.readouterr().out)
    assert (result["decision"], result["rounds_needed"]) == ("inconclusive", 3)
    assert result["challengers"]["w4a16"]["metrics"]["decode_tps"]["gain"] == pytest.approx(-0.0711, abs=0.0001)


@pytest.mark.parametrize(
    ("samples", "decision"),
    [
        (near(1.3), "adopt"),
        (near(0.7, better="lower"), "adopt"),
        (near(0.7), "keep"),
        (near(1.03), "keep"),
        (near(1.3) + near(1.3, metric="wall", better="lower"), "keep"),
        (near(1.3) + near(0.97, metric="other"), "adopt"),
        (rounds([1.8, 0.9, 1.5, 1.0]), "inconclusive"),
        (rounds([2, 2]), "inconclusive"),
        (rounds([1.3, 1.3]) * 50, "inconclusive"),  # repeats within a round are no more rounds
    ],
)
def test_the_rule(samples, decision):
    assert decided(samples).decision == decision


@pytest.mark.parametrize(("gate", "decision"), [("pass", "adopt"), ("fail", "keep"), ("inconclusive", "inconclusive")])
def test_no_gain_outweighs_a_gate(gate, decision):
    assert decided(near(2), {"b": Finding(gate, "")}).decision == decision
    assert decided(near(2), {}).decision == "inconclusive"


def test_the_rounds_needed_do_decide():
    ratios = [1.35, 1.0, 1.3, 1.05]
    needed = decided(rounds(ratios)).rounds_needed
    assert 4 < needed <= 12
    assert decided(rounds(ratios * 3)).decision == "adopt"


def test_more_challengers_widen_the_intervals_and_the_best_wins():
    samples = near(1.3) + near(1.6, arm="c")
    alone, both = (judge(samples, DecisionRule(arms, ["tps"])) for arms in (["a", "b"], ["a", "b", "c"]))
    assert both.challengers["b"].metrics["tps"].low < alone.challengers["b"].metrics["tps"].low
    assert both.winner == "c"


def test_rounds_alternate_and_a_clear_run_stops_at_four():
    rule, clear = DecisionRule(["a", "b"], ["tps"]), decided(near(2))
    assert [next_round(number, rule, clear) for number in (3, 4, 5)] == [["a", "b"], ["b", "a"], []]


def test_simulated_runs_keep_the_promised_error_rates():
    (false, plain, rounds_run), (true, _, _) = shares(400), shares(200, gain=0.3)
    assert false <= 0.05 < plain
    assert true >= 0.90
    assert (min(rounds_run), max(rounds_run)) == (4, 8)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + ORIN.replace("\n", "\r\n"),
        ORIN.replace(",", ";").replace(".", ","),
        ORIN.replace(",", "\t"),
        ORIN.replace(",", ", "),
        "Orin, 1M context\n\n" + ORIN.replace("\n", "\n,,,,\n"),
        ORIN.replace("arm,round", "Arm,ROUND").replace("nvfp4,2,decode_tps", "NVFP4,2.0,Decode_TPS"),
        ORIN.replace("nvfp4,2", HEADER + "nvfp4,2"),
    ],
)
def test_a_csv_as_people_save_it(text):
    assert read_samples(saved(text)) == read_samples(saved(ORIN))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ORIN.replace("value", "score"), "Add: value"),
        (ORIN.replace("7.98", "fast"), "line 2: value: 'fast'"),
        (ORIN.replace("7.98", "0"), "above zero"),
        (ORIN.replace("7.98", "7,98"), "line 2: more cells"),
        (ORIN.replace("7.98", '"7,98"'), "one decimal mark"),
        (ORIN.replace("7.06,higher", "7.06,lower"), "line 5: better"),
        ("arm;round;metric;value;better\na;1;m;1,234;higher\n", "two ways"),
        (ORIN.replace("w4a16", "w4a8"), "Did you mean 'w4a8'"),
        (HEADER, "no samples"),
    ],
)
def test_a_bad_csv_names_its_cause(text, cause):
    with pytest.raises(BadInput, match=cause):
        ab_judge(saved(text), ["nvfp4", "w4a16"])


def judged_rows(tmp_path, values, arms="a,b"):
    """`values` has each arm's list of rounds for each metric."""
    rows = [
        f"{arm},{number},{metric},{value},higher"
        for (arm, metric), each in values.items()
        for number, value in enumerate(each, 1)
    ]
    (tmp_path / "rows.csv").write_text("\n".join(["arm,round,metric,value,better", *rows]))
    return ab_judge(tmp_path / "rows.csv", arms.split(","))


def test_a_thousands_dot_is_not_taken_for_a_gain(tmp_path):
    with pytest.raises(BadInput, match="one unit"):
        judged_rows(tmp_path, {("a", "tps"): ["1.401", "1.402", "1.399"], ("b", "tps"): [981, 982, 983]})


def test_an_arm_whose_values_are_mostly_empty_is_not_adopted_and_unnamed_arms_are_named(tmp_path):
    result = judged_rows(tmp_path, {("a", "x"): [10] * 8, ("b", "x"): [20] * 3 + [""] * 5, ("b-1", "x"): [1]})
    assert result.decision == "inconclusive"
    assert "the arms b-1" in result.text()


def test_the_challenger_that_is_best_over_all_deciding_metrics_wins(tmp_path):
    levels = {"a": (100, 100), "b": (132, 92), "c": (130, 127)}
    values = {
        (arm, metric): [level] * 4 for arm, pair in levels.items() for metric, level in zip("xy", pair, strict=True)
    }
    assert judged_rows(tmp_path, values, "a,b,c").winner == "c"
