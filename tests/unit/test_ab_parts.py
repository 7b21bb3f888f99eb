"""The plan of an A/B, its estimate, one round's figures, and the edit of an adoption."""

import math
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from seatrial.ab.adoption import plan_edit
from seatrial.ab.answers import kl_prompts, questions_finding, read_more_tops
from seatrial.ab.downtime import estimate
from seatrial.ab.measurement import measure_arm
from seatrial.ab.plan import who_is_down
from seatrial.ab.progress import ArmProgress
from seatrial.ab.rule import DecisionRule, Sample, judge
from seatrial.ab.trial import Workload, plan_trial
from seatrial.base import paths
from seatrial.base.errors import BadInput, CheckFailed, CouldNotRun
from seatrial.box.handover import Handover
from seatrial.client import logprobs
from seatrial.client.api import Server
from seatrial.fleet.bundle import Bundle, unpack, unpacked_experiments
from seatrial.probes.target import Target
from seatrial.quality.answers import ScoredReply
from seatrial.render.shapefile import load_shape

MINE = """\
schema = 1
board = "cpu"

[lanes.chat]  # the lane
engine = "llamacpp"
model = "org/old"  # why this one
context = 2048

[lanes.chat.args]
flash-attn = "off"  # slow here

# the challenger
[arms.new]
lane = "chat"
model = "org/new"
boot_timeout_s = 900
args = { flash_attn = "on", threads = 4 }
accept = { known_answers = [{ prompt = "1+1?", expect = "2" }] }

[arms.short]
lane = "chat"
context = 1024
"""


def lane(path, arm="", name="chat"):
    return load_shape(path, arm).shape.lanes[name]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_edit_keeps_the_comments_and_the_other_arms(newline):
    path = Path("mine.toml")
    path.write_bytes(before := MINE.replace("\n", newline).encode())
    winner, short = lane(path, "new"), lane(path, "short")
    edit = plan_edit(load_shape(path), "new")
    edit.write()
    assert lane(path) == winner
    assert lane(path, "short") == short.model_copy(update={"args": short.args | {"threads": 4}})
    assert edit.notes == ["Arm short now has args.threads too, from its lane."]
    for comment in ("# the lane", "# why this one", "# slow here", "# the challenger"):
        assert f"{comment}{newline}".encode() in path.read_bytes()
    edit.undo()
    assert path.read_bytes() == before


def test_a_built_in_shape_is_copied_with_its_files_and_never_over_another():
    source, built_in = load_shape("orin-associate"), paths.packaged("shapes/orin-associate.toml").read_text()
    winner, loser = (lane(source.path, arm, "associate") for arm in ("w4a16", "nvfp4"))
    plan_edit(source, "w4a16").write()
    copy = load_shape("orin-associate")
    assert copy.path == Path("shapes/orin-associate.toml").absolute()
    assert (copy.shape.lanes["associate"], lane(copy.path, "nvfp4", "associate")) == (winner, loser)
    assert list(copy.kept.values()) == list(source.copied_files.values()) != []
    assert source.path.read_text() == built_in
    with pytest.raises(BadInput, match="would copy the built-in shape over"):
        plan_edit(source, "w4a16")


def test_the_copy_that_a_fleet_sent_is_not_edited():
    sent = unpack(Bundle.of(load_shape("cpu-small")).packed())
    with pytest.raises(BadInput, match="a copy that a fleet sent"):
        plan_edit(load_shape(sent), "q4")


def test_a_fleet_sends_what_the_arms_and_the_space_name_as_far_as_that_exists_and_fits(box, monkeypatch):
    monkeypatch.setattr("seatrial.fleet.bundle.MAX_MIB", 1)
    for name, size in (("q.csv", 1), ("t.jsonl", 1), ("arm.gguf", 1), ("tuned.gguf", 1), ("large.gguf", 2**21)):
        Path(name).write_bytes(bytes(size))
    arms = {name: {"lane": "chat", "model": f"./{name}.gguf"} for name in ("large", "absent", "arm")}
    tables = {"ab": {"questions": "q.csv", "traffic": "t.jsonl"}, "tune": {"space": {"model": ["./tuned.gguf"]}}}
    source = load_shape(box.shape(arms=arms, **tables), "arm")
    sent = {file.name for file in unpack(Bundle.of(source).packed()).parent.glob("[!.]*")}
    assert sent == {"scratch.toml", "fake.gguf", "arm.gguf", "tuned.gguf", "q.csv", "t.jsonl"}


def test_a_file_outside_the_bundles_folder_takes_no_room_from_one_inside(box, monkeypatch):
    monkeypatch.setattr("seatrial.fleet.bundle.MAX_MIB", 1)
    Path("shapes").mkdir()
    for name in ("q.csv", "shapes/t.jsonl"):
        Path(name).write_bytes(bytes(700_000))
    tables = {"ab": {"questions": "../q.csv", "traffic": "t.jsonl"}}
    shape = Path(box.shape({"chat": box.fake_lane(model="org/model")}, **tables)).rename("shapes/one.toml")
    assert [file.name for file in Bundle.of(load_shape(shape)).files] == ["one.toml", "t.jsonl"]


def test_a_host_whose_questions_have_changed_since_is_not_up_to_date(box):
    Path("q.csv").write_text("before")
    source = load_shape(box.shape({"chat": box.fake_lane(model="org/model")}, ab={"questions": "q.csv"}))
    sent = unpack(Bundle.of(source).packed())
    live = {"source": str(sent), "experiments": unpacked_experiments(sent)}
    assert not Bundle.of(source).has_newer_experiments(live)
    Path("q.csv").write_text("after")
    assert Bundle.of(source).has_newer_experiments(live)


@pytest.mark.parametrize(
    ("arms", "keys", "cause"),
    [
        (["q8"], {}, "at least one other"),
        (["q8", "q8"], {}, "at least one other"),
        (["q8", "q44"], {}, "Did you mean 'q4'"),
        (["q8", "q4"], {"depth": 2000}, "from 200 to"),
        (["q8", "q4"], {"max_hours": math.nan}, "--max-hours"),
    ],
)
def test_a_trial_that_cannot_run_is_refused(arms, keys, cause):
    with pytest.raises(BadInput, match=cause):
        plan_trial(load_shape("cpu-small"), arms, **keys)


def test_downtime_is_estimated_from_a_rollout_and_then_from_the_run_itself():
    trial = plan_trial(load_shape("orin-associate"), ["nvfp4", "w4a16"])
    assert estimate(trial, None, [], []).unknown == ["a boot", "the checks", "a round"]
    needle = {"name": "associate.needle", "figures": {"prompt_tokens": 128_000, "ttft_s": 90, "decode_tps": 32}}
    steps = [{"name": "boot associate", "seconds": 360}, {"name": "accept", "seconds": 500}]
    rollout = {"shape": "orin-associate", "steps": steps, "checks": [needle]}
    costs = estimate(trial, trial.releases["nvfp4"], [rollout], [{"model": "other", "cells": 7}])
    assert (costs.switch_s, costs.gates_s, costs.restore_s) == (360, 500 + 4000 * 90 / 128_000, 360)
    assert costs.measure_s == pytest.approx(90 * (128_000 + 6 * 512) / 128_000 + 8 * 128 / 32)
    steps = [{"name": "accept nvfp4", "seconds": 510}, {"name": "round 1 of nvfp4", "seconds": 200}]
    now = rollout | {"steps": steps, "work": vars(trial.work)}
    assert estimate(trial, None, [rollout, now], []).rounds_s(4, 2, 2) == 4 * 360 + 2 * 510 + 8 * 200


def test_the_plan_says_that_the_whole_lane_stops_if_one_of_its_replicas_must():
    handovers = {"new": Handover(["chat", "other"], dict.fromkeys(["chat.R2", "other.R2"], "there is no room"))}
    assert re.findall(r"(\S+) stops serving", who_is_down("chat", handovers, None)) == ["chat", "other.R2"]


def one_round(engine, sessions=0):
    work = Workload.within(65536, 300, 16, 2, sessions)
    return measure_arm(Target.at(engine.url), work, "a", 1, ["decode_tps"], lambda note: None).samples


def test_a_round_has_every_metric(engine):
    engine.script(token_s=0.01)
    metrics = [sample.metric for sample in one_round(engine, sessions=1)]
    assert metrics == [*["decode_tps"] * 3, "ttft_s", "output_tps", "agentic_wall_s"]


@pytest.mark.parametrize(
    ("script", "error"),
    [({"metrics": False}, CouldNotRun), ({"cached": 100}, CouldNotRun), ({"fault": "cut"}, CheckFailed)],
)
def test_a_round_that_is_unproven_warm_or_broken_gives_no_figure(engine, script, error):
    engine.script(token_s=0.005, **script)
    with pytest.raises(error):
        one_round(engine)


def test_log_probabilities_give_the_true_divergence(engine):
    server = Server(engine.url)
    reference = logprobs.read_tops(server, "fake")
    assert logprobs.compare(reference, reference).kl == 0
    engine.script(likeliest=0.4)
    divergence = logprobs.compare(reference, logprobs.read_tops(server, "fake"))
    assert divergence.kl == pytest.approx(0.7 * math.log(0.7 / 0.4) + 0.3 * math.log(0.3 / 0.6), abs=1e-5)
    assert divergence.top1 == 0
    assert logprobs.compare(reference, [{}] * len(reference)) is None


def test_adopting_loses_no_comment(tmp_path):
    (path := tmp_path / "s.toml").write_text(
        'schema = 1\nboard = "cpu"\n[lanes.chat]\nengine = "llamacpp"\nmodel = "./a #1.gguf"\ncontext = 1024\n'
        'command = [\n  "a", # first\n]\n[lanes.chat.accept]\n# why\nneedle_tokens = [] # none\nreply_tokens = 20\n\n'
        '# About b\n[arms.b]\nlane = "chat"\nmodel = "./b.gguf"\ncommand = ["c"]\naccept = { needle_tokens = [500] }\n'
    )
    wanted = load_shape(path, "b").shape.lanes
    plan_edit(load_shape(path), "b").write()
    assert load_shape(path).shape.lanes == wanted
    assert all(each in path.read_text() for each in ("# why\nneedle_tokens = [500] # none", "# About b\n[arms.b]"))
    assert path.read_text().endswith("}\n\n# first\n")


def trial_with(tmp_path, ab):
    (tmp_path / "mine.toml").write_text(f"{MINE}\n[ab]\n{ab}")
    return plan_trial(load_shape(tmp_path / "mine.toml"), ["chat", "new"])


def test_the_probabilities_are_compared_on_the_users_own_prompts_if_there_are_any(tmp_path):
    assert kl_prompts(trial_with(tmp_path, "")) == logprobs.prompts()
    prompts = [f"Ticket {number} says that the parcel never came to the door" for number in range(200)]
    (tmp_path / "q.csv").write_text("prompt,expect\n" + "".join(f"{prompt},late\n" for prompt in prompts))
    trial = trial_with(tmp_path, 'questions = "q.csv"\nmax_quality_loss = 0.01')
    assert len(set(starts := kl_prompts(trial))) == 84
    assert all(any(prompt.startswith(start) for prompt in prompts) for start in starts)
    assert "Warning: it takes 3" in str(trial)
    (tmp_path / "q.csv").write_text("prompt,expect\na,b\n")
    assert trial_with(tmp_path, 'questions = "q.csv"\nmax_quality_loss = 0.01').key != trial.key


def test_probabilities_that_decide_nothing_are_read_only_while_their_time_lasts(monkeypatch):
    now, tops = [0], []

    def read_tops(*_):
        now[0] += 3
        return [{"a": 1.0}]

    monkeypatch.setattr(logprobs, "read_tops", read_tops)
    monkeypatch.setattr("seatrial.ab.answers.time", SimpleNamespace(monotonic=lambda: now[0]))
    read_more_tops(None, "chat", ["abc"] * 84, tops, allowed_s=10, token_s=11)
    assert tops == []
    for expected in (3, 6):
        read_more_tops(None, "chat", ["abc"] * 84, tops, allowed_s=10, token_s=1)
        assert len(tops) == expected


@pytest.mark.parametrize(("old", "new", "decision"), [(0, 0, "keep"), (0, 2, "adopt"), (2, 0, "keep")])
def test_a_goodput_of_zero_is_a_result(old, new, decision):
    values = {"a": old, "b": new}
    samples = [Sample(arm, n, "goodput_rps", values[arm] * (1 + n / 50), "higher") for arm in "ab" for n in range(4)]
    assert judge(samples, DecisionRule(["a", "b"], ["goodput_rps"])).decision == decision


@pytest.mark.parametrize(
    ("right", "asked", "verdict"),
    [(5, 5, "pass"), (0, 5, "inconclusive"), (39, 40, "pass"), (37, 40, "inconclusive"), (30, 40, "fail")],
)
def test_without_a_margin_an_arm_that_looks_worse_on_too_few_questions_does_not_pass(tmp_path, right, asked, verdict):
    def arm(count):
        return ArmProgress(release="", answers=[ScoredReply("", number < count) for number in range(asked)])

    assert (
        questions_finding(trial_with(tmp_path, ""), {"chat": arm(asked), "new": arm(right)}, "new").verdict == verdict
    )
