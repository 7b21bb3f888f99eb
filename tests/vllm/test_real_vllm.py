"""Rollouts and flag checks on real vLLM for the CPU. `nox -s vllm` builds it and runs these."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import requests
import tomlkit

from seatrial.base import paths
from seatrial.checks import engine_checks
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import known_shapes, load_shape
from seatrial.scripts.kv_calibrate import CalibrateOptions, kv_calibrate
from seatrial.watch.gateway_client import GatewayClient
from tests.support.box import failed, steps
from tests.support.watching import happened

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def built_in():
    shape = tomlkit.parse(paths.packaged("shapes/cpu-vllm.toml").read_text()).unwrap()
    for lane in shape["lanes"].values():
        lane["env"]["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"  # the lanes share the cores
    return shape


def passed(result):
    return {check["name"] for check in result["checks"] if check["verdict"] == "pass"}


def test_every_built_in_lanes_flags_are_taken():
    found = {}
    for name, path in known_shapes(paths.packaged("shapes")).items():
        for arm in ("", *load_shape(path).shape.arms):
            release = render_release(load_shape(path, arm), "process", own_copies=False)
            for lane in [lane for lane in release.lanes if release.shape.lanes[lane].engine == "vllm"]:
                found[name, arm, lane] = engine_checks.flags(release, lane)
    assert len(found) >= 18
    assert {key: finding.detail for key, finding in found.items() if finding.verdict != "pass"} == {}


def test_three_lanes_then_wrong_flags_an_arm_and_a_rollback(box, built_in):
    lanes, keys = built_in["lanes"], {key: built_in[key] for key in ("boot_order", "arms")}
    lanes["chat"]["args"]["tp"] = 1
    lanes["chat"]["accept"]["thinking"] = False
    first = box.roll_out(lanes, **keys)
    assert {"chat.flags", "chat.needle.1000.streamed", "embed.embed", "rerank.rerank"} < passed(first)

    pids = box.pids()
    for args, message in (
        ({"max-num-sequences": 2}, "Did you mean --max-num-seqs?"),
        ({"tool-call-parser": "hermez"}, "Did you mean 'hermes'?"),
        ({"max-num-seqs": "many"}, "--max-num-seqs"),  # only its parser knows this one
    ):
        wrong = box.roll_out(lanes | {"chat": lanes["chat"] | {"args": args}}, **keys, code=1)
        assert message in failed(wrong)["chat.flags"]
    assert box.pids() == pids

    assert [step for step in steps(box.roll_out(lanes, "--arm", "ngram", **keys)) if "boot" in step] == ["boot chat"]
    assert box.run("rollback")["live"] == first["release"]
    assert "Paris" in box.ask()


def test_a_context_past_the_models_is_warned_of_diagnosed_and_can_be_allowed(box, built_in):
    lane = built_in["lanes"]["chat"] | {"context": 16_384}
    refused = box.roll_out({"chat": lane}, code=1)
    assert "past its model's own of 8,192" in Path(refused["transcript"]).read_text()
    assert "set VLLM_ALLOW_LONG_MAX_MODEL_LEN" in failed(refused)["boot chat"]

    lane["env"]["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"
    cause = "".join(failed(box.roll_out({"chat": lane | {"args": {"tp": 2, "enforce-eager": True}}}, code=1)).values())
    assert "divisible" in cause
    assert "is greater than the derived" in Path(cause.rpartition("Its whole log is ")[2]).read_text()


def test_calibrated_scales_are_served(box, built_in):
    if "avx512f" not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip("vLLM's FP8 cache on the CPU needs AVX-512")
    lane = built_in["lanes"]["chat"] | {
        "context": 2048,
        "args": {"enforce-eager": True},
        "accept": {"needle_tokens": []},
    }
    made = kv_calibrate(lane["model"], box.folder / "scales", options=CalibrateOptions(context=512, max_tokens=2048))
    assert "chat.kv_scales" in passed(box.roll_out({"chat": lane | {"kv_scales": str(made.scales)}}))


def test_an_adapter_is_trained_gated_and_served(box, built_in):
    lane = built_in["lanes"]["chat"] | {
        "context": 2048,
        "args": {"enforce-eager": True},
        "accept": {"needle_tokens": []},
    }
    data = ["--corpus", EXAMPLES / "ships-log.jsonl", "--probes", EXAMPLES / "ships-log-probes.csv"]
    box.run("adapt", *data, "--shape", box.shape({"chat": lane}))
    assert {"chat.adapter.gate", "chat.adapter.base", "chat.adapter.served"} < passed(box.run("accept"))


def test_the_watcher_sees_a_prefill_move_and_cures_a_frozen_engine_core(box, built_in):
    chat = built_in["lanes"]["chat"] | {"accept": {"needle_tokens": []}}
    chat["args"] |= {"max-num-batched-tokens": 128, "max-num-seqs": 2}
    box.roll_out({"chat": chat}, watch={"hung_after_s": 20}, gateway={"hold_s": 900})
    gateway, seen = GatewayClient(box.url, ""), []
    with ThreadPoolExecutor() as pool:
        body = {"prompt": "hello there friend " * 600, "max_tokens": 1}
        reply = pool.submit(requests.post, f"{box.url}/v1/completions", json=body)
        while not reply.done():
            seen.append(gateway.progress("chat", "vllm", 30))
            time.sleep(0.1)
    in_prefill = [progress for progress in seen if progress["prompt_tokens"] == seen[0]["prompt_tokens"]]
    assert (reply.result().ok, len({progress["cache_use"] for progress in in_prefill}) > 5) == (True, True)

    for child in psutil.Process(box.pids()["chat"]).children(recursive=True):
        child.suspend()
    assert requests.get(f"{box.url}/ready").ok
    assert "Paris" in box.ask()
    assert len(happened("hung", "chat")) == 1
