"""Each pair of features, and each feature on each runtime: it works and has a test, or `plan` refuses it by name."""

import itertools
import re
from pathlib import Path

import pytest

from seatrial.fleet.bundle import Bundle, unpack, unpacked_experiments
from seatrial.render.shapefile import load_shape
from tests.support.features import adapter, six_bit, vllm_lane
from tests.support.memory import memory_box
from tests.support.targets import write_target

ROOT = Path(__file__).parents[2]
FEATURES = ("adapter", "kv_cache", "replicas", "workers", "on_demand", "ab", "tune", "fleet")
RUNTIMES = ("process", "compose", "kubernetes")
PAIRS = [*itertools.combinations(FEATURES, 2), *itertools.product(FEATURES, RUNTIMES)]

# By test: the pairs that it shows to work on the scripted engine.
SCRIPTED = {
    "tests/e2e/test_combinations.py": {
        "test_each_replica_serves_the_adapter_on_the_six_bit_cache": (
            "adapter+kv_cache adapter+replicas kv_cache+replicas adapter+compose"
        ),
        "test_a_lane_on_demand_wakes_with_its_adapter_and_the_six_bit_cache": "adapter+on_demand kv_cache+on_demand",
        "test_an_ab_adopts_an_adapter_and_the_six_bit_cache_for_each_replica": "adapter+ab kv_cache+ab replicas+ab",
        "test_tuning_chooses_among_adapters_caches_and_counts_of_replicas": "adapter+tune kv_cache+tune replicas+tune",
        "test_an_experiment_on_a_sleeping_lane_leaves_every_lane_able_to_wake": "on_demand+ab on_demand+tune",
        "test_an_experiment_boots_each_arm_on_every_node": "workers+ab workers+tune",
        "test_a_fleets_host_gets_the_adapter_and_the_scales_for_replicas_and_lanes_on_demand": (
            "adapter+fleet kv_cache+fleet replicas+fleet on_demand+fleet fleet+compose"
        ),
        "test_a_fleets_host_is_the_head_of_a_lane_with_workers": "workers+fleet",
        "test_an_experiment_on_a_fleets_host_has_its_files_and_leaves_the_host_as_the_target_has_it": (
            "ab+fleet tune+fleet"
        ),
    },
    "tests/e2e/test_ab.py": {
        "test_arms_alternate_until_it_is_clear_and_the_live_release_comes_back": "ab+compose",
    },
    "tests/e2e/test_fleet.py": {"test_a_fleets_life": "fleet+process"},
    "tests/e2e/test_on_demand.py": {
        "test_lanes_are_accepted_in_turn_and_the_least_recently_used_makes_room": "on_demand+process on_demand+compose",
    },
    "tests/e2e/test_replicas.py": {
        "test_replicas_are_replaced_one_at_a_time_and_restored_so_when_the_last_is_rejected": "replicas+compose",
    },
    "tests/e2e/test_six_bit_lane.py": {
        "test_the_engine_finds_the_plugin_and_a_lane_that_does_not_use_it_is_rejected": "kv_cache+compose",
    },
    "tests/e2e/test_tune.py": {
        "test_the_best_trial_that_passes_wins_a_fresh_ab_and_is_written_into_the_shape": (
            "ab+tune tune+process tune+compose"
        ),
    },
    "tests/e2e/test_workers.py": {
        "test_three_nodes_boot_as_one_and_a_worker_killed_in_a_rollout_restores_them": "workers+compose",
    },
    "tests/cluster/test_kubernetes.py": {
        "test_replicas_with_no_spare_gpu_are_replaced_one_at_a_time": "replicas+kubernetes",
        "test_a_fleets_host_deploys_to_its_cluster_repairs_drift_and_takes_it_down_when_it_leaves": "fleet+kubernetes",
    },
}
# The same, on real llama.cpp or vLLM.
REAL = {
    "tests/ml/test_adapt.py": {"test_adapt_serves_what_it_trained_and_repeats_only_what_changed": "adapter+process"},
    "tests/vllm/test_six_bit.py": {
        "test_smollm2_is_rolled_out_with_a_larger_pool_and_matches_the_simulation": "kv_cache+process",
    },
    "tests/e2e/test_replicas.py": {
        "test_two_real_replicas_lose_no_new_request_when_one_is_killed": "replicas+process",
    },
    "tests/vllm/test_nodes.py": {
        "test_three_nodes_answer_and_a_worker_killed_in_a_rollout_leaves_the_previous_release_and_no_process": (
            "workers+process"
        ),
    },
    "tests/e2e/test_tutorial.py": {"test_the_tutorials_commands_print_what_it_shows": "ab+process"},
}
# By pattern: the pairs whose test is scripted, and whose run on a real engine is in evidence/.
RECORDED = {
    "*-bench-watcher.json": "on_demand+process on_demand+compose",
    "*-tune-tune-llamacpp.json": "ab+tune tune+process",
}
REFUSED = (
    "adapter+workers kv_cache+workers replicas+workers workers+on_demand replicas+on_demand adapter+kubernetes "
    "kv_cache+kubernetes workers+kubernetes on_demand+kubernetes ab+kubernetes tune+kubernetes"
)


def pairs_in(*texts):
    return [tuple(pair.split("+")) for text in texts for pair in text.split()]


def covered_by(tests):
    return pairs_in(*(text for by_name in tests.values() for text in by_name.values()))


def shape_with(box, features):
    of_lane = {
        "adapter": adapter(box, "adapter"),
        "kv_cache": six_bit(box),
        "replicas": {"replicas": 2},
        "workers": {"workers": ["ops@worker.invalid"], "args": {"tp": 2}, "model": str(box.folder / "model")},
        "on_demand": {"on_demand": True},
        "kubernetes": {"image": "vllm"},
    }
    of_shape = {
        "ab": {"ab": {"rounds": 4}, "arms": {"short": {"lane": "chat", "context": 512}}},
        "tune": {"tune": {"space": {"context": [512]}}},
        "kubernetes": {"runtime": "kubernetes", "kubernetes": {"context": "lab", "namespace": "llm"}},
    }
    lane = {key: value for feature in features for key, value in of_lane.get(feature, {}).items()}
    tables = {key: value for feature in features for key, value in of_shape.get(feature, {}).items()}
    return box.shape({"chat": vllm_lane(box, **lane)}, watch={}, **tables)


def test_each_pair_is_listed_once():
    assert sorted([*covered_by(SCRIPTED), *covered_by(REAL), *pairs_in(REFUSED)]) == sorted(PAIRS)


def test_each_test_and_record_that_is_named_exists():
    for file, names in (*SCRIPTED.items(), *REAL.items()):
        assert set(names) <= set(re.findall(r"(?m)^def (test_\w+)", (ROOT / file).read_text())), file
    assert [pattern for pattern in RECORDED if not any((ROOT / "evidence").glob(pattern))] == []


@pytest.mark.parametrize("pair", pairs_in(REFUSED), ids="+".join)
def test_a_plan_and_a_fleets_plan_refuse_the_pair_and_name_both(tmp_path, pair):
    with memory_box(tmp_path) as box:
        shape = shape_with(box, pair)
        write_target(fleet={"hosts": {"here": {"shape": str(shape)}}})
        for argv in (["plan", "--shape", shape], ["fleet.plan"]):
            error = box.run(*argv, code=2)["error"].replace(str(tmp_path), "").lower()
            assert any(set(pair) <= set(re.findall(r"\w+", line)) for line in error.splitlines()), error


def test_a_fleets_plan_refuses_a_model_that_would_reach_the_host_and_not_its_workers(tmp_path):
    with memory_box(tmp_path) as box:
        shape = box.shape({"chat": vllm_lane(box, workers=["ops@worker.invalid"], args={"tp": 2})})
        write_target(fleet={"hosts": {"here": {"shape": str(shape)}}})
        assert "not to the lane's `workers`" in box.run("fleet.plan", code=2)["error"]


def test_the_docs_table_says_the_same():
    lines = (ROOT / "docs" / "combinations.md").read_text().partition("\n## ")[0].splitlines()
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|"))
    written = {(row[0], name): cell for row in rows for name, cell in zip(header[1:], row[1:], strict=True) if cell}
    expected = dict.fromkeys(covered_by(SCRIPTED), "scripted") | dict.fromkeys(pairs_in(REFUSED), "**refused**")
    expected |= dict.fromkeys([*covered_by(REAL), *pairs_in(*RECORDED.values())], "real")
    assert written == {(second, first): cell for (first, second), cell in expected.items()}


def test_a_file_that_only_an_arm_names_is_sent_again_without_moving_the_lanes_model(box):
    lanes, other = {"chat": box.fake_lane()}, box.folder / "other.gguf"
    path = box.shape(lanes, arms={"other": {"lane": "chat", "model": "./other.gguf"}})
    without = Bundle.of(load_shape(path))
    other.write_text("one")
    first = Bundle.of(load_shape(path))
    sent = unpack(first.packed())
    live = {"source": str(sent), "experiments": unpacked_experiments(sent)}
    other.write_text("two")
    second = Bundle.of(load_shape(path))
    assert without.hash == first.hash == second.hash
    assert [bundle.has_newer_experiments(live) for bundle in (first, second)] == [False, True]
    assert (unpack(second.packed()), sent.with_name("other.gguf").read_text()) == (sent, "two")
