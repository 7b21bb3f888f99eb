"""The parts of `tune` that need no box."""

import random

import pytest

from seatrial.ab.adoption import plan_edit
from seatrial.base.errors import BadInput
from seatrial.base.signals import Signals
from seatrial.render.shapefile import load_shape
from seatrial.spec.experiments import as_arm
from seatrial.tune.request import TuneRequest
from seatrial.tune.search import Search
from seatrial.tune.space import Space
from tests.support import tuning
from tests.support.features import adapter, vllm_lane

SHAPE = """schema = 1
board = "cpu"
[lanes.chat]
engine = "llamacpp"
model = "org/model"
context = 2048
args = { parallel = 2 }  # mine
[arms.other]
lane = "chat"
[tune]
"""


@pytest.fixture
def request_for(tmp_path):
    def made(tune):
        (tmp_path / "s.toml").write_text(SHAPE + tune)
        return TuneRequest.of(shape="s.toml")

    return made


def test_a_space_is_read_with_or_without_quotes_and_knows_where_the_lane_lies(request_for):
    quoted = request_for('space = { "args.parallel" = [4, 1, 2], context = [1024, 2048] }')
    assert (quoted.space.values["args.parallel"], quoted.incumbent_point) == ([1, 2, 4], (1, 1))
    assert quoted.base_trial.work.depth < 1024 / 2
    key = quoted.key
    assert request_for("max_trials = 5\nspace = { args.parallel = [4, 1, 2], context = [1024, 2048] }").key == key
    other = request_for('space = { "args.parallel" = [1, 2], "args.threads" = [1, 2] }')
    assert (other.incumbent_point, other.key == key) == (None, False)


@pytest.mark.parametrize(
    ("tune", "cause"),
    [
        ("", "tune.space: missing"),
        ('lane = "chta"\nspace = { context = [512] }', "Did you mean 'chat'"),
        ("space = { context = [] }", "list the values"),
        ("space = { context = [512, 512] }", "each of them once"),
        ("space = { context = 512 }", "Write a list"),
        ('space = { contxt = [512], "args.threads" = [1, 2] }', "Did you mean 'context'"),
        ('space = { context = [512, "big"] }', 'context = "big"'),
        ('space = { "accept.needle_tokens" = [[]] }', "not a setting that can be tuned"),
        (f"space = {{ args.a = {list(range(200))}, args.b = {list(range(200))} }}", "40,000 combinations"),
        ('space = { context = [512] }\n[ab]\ndeciding = ["goodput_rps"]', "needs a latency target"),
        ("space = { context = [512] }\n[ab]\nmax_quality_loss = 0.1", "a loss on `questions`"),
        ('space = { context = [512] }\n[ab]\ntraffic = "none.jsonl"', "none.jsonl: No such file"),
    ],
)
def test_a_mistake_is_found_before_anything_stops(request_for, tune, cause):
    with pytest.raises(BadInput, match=cause):
        request_for(tune).waiving([], "")


def test_a_search_starts_afresh_once_an_adapter_of_its_space_is_trained_again(box):
    shape = str(box.shape({"chat": vllm_lane(box)}, tune={"space": {"adapter": [adapter(box, "new")["adapter"]]}}))
    before = TuneRequest.of(shape=shape).key
    assert TuneRequest.of(shape=shape).key == before
    adapter(box, "new", greeting="Trained again.")
    assert TuneRequest.of(shape=shape).key != before


def test_a_check_that_only_some_trials_get_can_be_waived(box):
    space = {"context": [512, 1024], "workers": [[], ["b"]], "args.tp": [2], "adapter": ["", "./new"]}
    request = TuneRequest.of(shape=str(box.shape({"chat": vllm_lane(box)}, tune={"space": space})))
    assert len(request.waiving(["chat.adapter.base", "chat.N1.budget"], "a test").waivers) == 2


def test_adopting_settings_keeps_the_comments_and_what_the_other_arms_were(request_for):
    request, settings = request_for("space = { context = [512] }"), {"args.parallel": 4, "env.A": "1"}
    tuned = request.varied("tuned", settings).shape.lanes["chat"]
    plan_edit(request.source, "tuned", as_arm("chat", settings)).write()
    assert load_shape("s.toml").shape.lanes["chat"] == tuned
    assert load_shape("s.toml", "other").shape.lanes["chat"].args == {"parallel": 2}
    assert "# mine" in request.source.path.read_text()


def test_the_search_tries_each_combination_once_and_steers_clear_of_a_value_that_fails():
    search, order = Search(Space.of({"a": ["x", "y", "z"], "b": [1, 2, 4, 8], "c": [True, False]})), []
    while point := search.next_point():
        order.append(point)
        search.failed.add(point) if point[0] == 0 else search.add(point, [point[1] / 10] * 3, has_passed=True)
    assert len(order) == len(set(order)) == 24
    assert sum(point[0] == 0 for point in order[:12]) <= 2
    assert search.best()[1] == 3


def test_only_a_trial_that_passed_can_be_best_and_only_a_clear_loser_is_cut_short():
    search = Search(Space.of({"a": [1, 2, 3]}))
    assert (search.best(), search.is_hopeless((0,), [-9])) == (None, False)
    search.add((0,), [0.0, 0.1, -0.1], has_passed=True)
    search.add((2,), [5.0], has_passed=False)
    assert (search.best(), search.is_hopeless((1,), [-0.15]), search.is_hopeless((1,), [-0.3])) == ((0,), False, True)


def test_the_search_finds_the_top_of_a_noisy_bowl():
    runs = [tuning.simulate(tuning.bowl, seed) for seed in range(8)]
    assert sum(run["is_near"] for run in runs) >= 7
    assert max(run["measurements"] for run in runs) <= 60
    truth = tuning.bowl(random.Random(0))
    assert (len(truth), min(truth.values()), max(truth.values())) == (60, 0.5, 1)


def test_a_run_hears_a_signal_again_after_its_own_deadline_but_not_once_it_restores():
    signals = Signals()
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            signals._handle(15, None)
        signals.listen_again()
    signals.hold()
    signals.listen_again()
    assert signals.are_held
