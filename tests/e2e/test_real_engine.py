"""The main job, on real llama.cpp and real models."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import openai
import psutil
import pytest
import requests

from seatrial.base import paths
from seatrial.engines import llamacpp, llamacpp_programs
from seatrial.engines.flag_list import read_flag_list
from seatrial.models import hub
from seatrial.models.geometry import Geometry, read_geometry
from tests.support.box import compose_as_a_drill, failed
from tests.support.users import Users

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ONE_THREAD = {"args": {"threads": 1}}  # llama.cpp's threads spin while they wait, and other tests share the cores
CHAT = ONE_THREAD | {"engine": "llamacpp", "model": SMOL, "quantization": "q8_0", "context": 1024}
CHAT |= {"accept": {"needle_tokens": [400], "reply_tokens": 32}}
EMBED = {"engine": "llamacpp", "task": "embed", "model": "sentence-transformers/all-MiniLM-L6-v2", "context": 512}
ASKED = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 12}
ASKED |= {"extra_body": {"temperature": 0}}

pytestmark = pytest.mark.usefixtures("real_model")


@pytest.mark.drill
def test_the_cpu_board_serves_passes_and_stops(box):
    shape = box.folder / "cpu-small.toml"  # the built-in one, on a port that a live demo does not hold
    shape.write_text(paths.packaged("shapes/cpu-small.toml").read_text().replace("8001", str(box.port)))
    printed = box.text("rollout", "--shape", shape)

    transcript = Path(re.search(r"Transcript: (.*)", printed)[1])
    record = json.loads(transcript.with_suffix(".json").read_text())
    assert record["verdict"] == "pass"
    assert {"chat.health", "chat.context", "chat.needle.400.streamed", "chat.needle.400.plain"} < {
        check["name"] for check in record["checks"]
    }
    assert record["services"]["chat"]["argv"][0].endswith("llama-server")
    assert "seatrial down" in printed
    curl = subprocess.run(re.search(r"curl .*", printed)[0], shell=True, capture_output=True, check=True)
    assert json.loads(curl.stdout)["choices"][0]["message"]["content"]

    client = openai.OpenAI(base_url=f"{box.url}/v1", api_key="unused")
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    chunks = client.chat.completions.create(model=SMOL, messages=messages, temperature=0, stream=True)
    pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
    assert len(pieces) > 3
    assert "Paris" in "".join(pieces)
    assert [model.id for model in client.models.list()] == ["chat"]

    processes = [psutil.Process(pid) for pid in box.pids().values()]
    assert box.run("down")["stopped"] == ["gateway", "chat"]
    assert not [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
    assert box.run("status")["release"] is None


@compose_as_a_drill
def test_both_official_clients_work_through_an_alias_with_a_named_key(either_box):
    box, engine = either_box, either_box.llamacpp_keys()
    chat = CHAT | engine | {"aliases": ["gpt-4o", "claude-sonnet-4-5"], "accept": {"needle_tokens": []}}
    box.roll_out({"smol2.0": chat, "embed": EMBED | engine | {"aliases": ["text-embedding-3-small"]}})
    pids, key = box.pids(), box.run("keys.add", "--name", "laptop")["key"]

    gpt = openai.OpenAI(base_url=box.url, api_key=key, max_retries=0)  # with no /v1, as people often write it
    assert "Paris" in gpt.chat.completions.create(model="gpt-4o", **ASKED).choices[0].message.content
    chunks = gpt.chat.completions.create(model="gpt-4o", stream=True, **ASKED)
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert len(gpt.embeddings.create(model="text-embedding-3-small", input="Hi").data[0].embedding) == 384
    assert gpt.models.retrieve("gpt-4o").id == "gpt-4o"
    with pytest.raises(openai.BadRequestError, match="is an embedder"):
        gpt.chat.completions.create(model="embed", **ASKED)

    claude, model = anthropic.Anthropic(base_url=box.url, api_key=key, max_retries=0), "claude-sonnet-4-5"
    assert "Paris" in claude.messages.create(model=model, **ASKED).content[0].text
    with claude.messages.stream(model=model, **ASKED) as stream:
        assert "Paris" in stream.get_final_text()
    assert claude.messages.count_tokens(model=model, messages=ASKED["messages"]).input_tokens == 37

    headers = {"Authorization": f"Bearer {key}"}
    infill = requests.post(f"{box.url}/infill", json={"input_prefix": "a", "input_suffix": "b"}, headers=headers)
    assert "Infill is not supported by this model" in infill.text  # llama.cpp's own answer
    page = requests.get(f"{box.url}/metrics/gateway", headers=headers).text
    assert 'requests_total{key="laptop",lane="smol2.0",status="200"} 5.0' in page
    assert 'tokens_total{key="laptop",kind="completion",lane="smol2.0"}' in page
    assert [each["name"] for each in box.run("keys.list")["keys"]] == ["laptop"]
    box.run("accept")

    box.run("keys.remove", "--name", "laptop")
    with pytest.raises(anthropic.AuthenticationError):
        claude.messages.create(model=model, **ASKED)
    assert box.pids() == pids


@pytest.mark.drill
@pytest.mark.parametrize("strategy", ["beside", "replace"])
def test_both_official_clients_are_answered_throughout_a_rollout(either_box, strategy):
    box, rollout = either_box, {"strategy": strategy}
    chat = CHAT | box.llamacpp_keys() | {"aliases": ["gpt-4o"], "accept": {"needle_tokens": []}}
    box.roll_out({"chat": chat | {"args": {"threads": 1, "parallel": 4}}}, rollout=rollout)
    before, key = box.pids()["chat"], box.run("keys.add", "--name", "laptop")["key"]
    gpt = openai.OpenAI(base_url=box.url, api_key=key, max_retries=0)
    claude = anthropic.Anthropic(base_url=box.url, api_key=key, max_retries=0)

    def ask_both():
        assert "Paris" in gpt.chat.completions.create(model="gpt-4o", **ASKED).choices[0].message.content
        with claude.messages.stream(model="gpt-4o", **ASKED) as stream:
            assert "Paris" in stream.get_final_text()

    changed = chat | {"args": {"threads": 1, "parallel": 5}}
    with Users(box.url, ["gpt-4o"], key=key) as users, ThreadPoolExecutor() as pool:
        driver = pool.submit(box.roll_out, {"chat": changed}, rollout=rollout)
        while not driver.done():
            ask_both()
        driver.result()
        ask_both()
    assert users.failed() == []
    assert box.pids()["chat"] != before


@pytest.mark.drill
def test_two_lanes_boot_in_order_through_compose(compose_box):
    engine = compose_box.llamacpp_keys()
    lanes = {"chat": CHAT | engine, "embed": EMBED | engine}
    result = compose_box.roll_out(lanes, boot_order=["embed", "chat"])

    assert {"embed.embed", "chat.context"} < {check["name"] for check in result["checks"]}
    status = compose_box.run("status")
    starts = [status["lanes"]["embed"]["started_at"], status["lanes"]["chat"]["started_at"]]
    assert starts[0] < starts[1] < status["gateway"]["started_at"]
    assert "Paris" in compose_box.ask()
    assert "server is listening" in compose_box.run("logs", "--lane", "chat")["logs"]["chat"]

    compose_box.run("down")
    for kind in (["ps", "--all"], ["network", "ls"]):
        label = f"--filter=label=com.docker.compose.project={paths.project()}"
        assert subprocess.check_output(["docker", *kind, "--quiet", label]) == b""


def test_the_converted_models_compute_what_transformers_does(box):
    """The expected figures are from transformers in float32. Leaving out the q and k reordering breaks them."""
    unchecked = {"quantization": "f16", "accept": {"needle_tokens": []}}
    box.roll_out({"chat": CHAT | unchecked, "embed": EMBED})
    body = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 1}
    reply = requests.post(f"{box.url}/v1/chat/completions", json=body | {"logprobs": True, "top_logprobs": 3}).json()
    top = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    assert reply["usage"]["prompt_tokens"] == 37
    assert [token["id"] for token in top] == [504, 38634, 1653]
    assert [token["logprob"] for token in top] == pytest.approx([-0.1849, -3.1831, -4.0023], abs=0.03)

    reply = requests.post(f"{box.url}/v1/embeddings", json={"input": "Unbelievably, the Café opened."}).json()
    assert reply["data"][0]["embedding"][:4] == pytest.approx([0.0639, -0.0059, -0.0199, 0.0975], abs=0.002)


def test_an_embedder_that_is_served_as_a_reranker_fails(box):
    result = box.roll_out({"rerank": EMBED | ONE_THREAD | {"task": "rerank"}}, code=1)
    assert "Is the model made for this task?" in failed(result)["rerank.rerank"]


def test_a_context_that_the_model_lacks_fails(box):
    result = box.roll_out({"embed": EMBED | {"context": 1024}}, code=1)
    assert failed(result) == {"embed.context": "the lane serves 512 tokens, and the shape asks for 1024"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"args": {"no-such-flag": 1}}, "invalid argument: --no-such-flag"), ({"model": "./torn.gguf"}, "whole GGUF")],
)
def test_a_boot_failure_is_quoted_from_the_real_log(box, real_model, change, cause):
    with Path(real_model).open("rb") as whole:
        (box.folder / "torn.gguf").write_bytes(whole.read(5_000_000))
    lane = {"engine": "llamacpp", "model": real_model, "context": 512} | change
    waive = ["--waive", "chat.flags", "--reason", "to reach the boot"]
    assert cause in failed(box.roll_out({"chat": lane}, *waive, code=1))["boot chat"]


@pytest.mark.drill
def test_demanding_tool_calls_of_smollm2_fails_and_the_old_release_answers(box):
    quick = CHAT | {"accept": {"needle_tokens": []}}
    old = box.roll_out({"chat": quick})
    memory = json.loads(Path(old["record"]).read_text())["services"]["chat"]["memory"]
    assert memory["predicted"]["kv_tokens"] == memory["measured"]["kv_tokens"] == 1024

    new = box.roll_out({"chat": quick | {"context": 512, "accept": {"tool_calls": True}}}, code=1)
    assert list(failed(new)) == ["chat.tool_call"]
    assert new["live"] == box.run("status")["release"] == old["release"]
    assert "Paris" in box.ask()
    assert requests.get(f"{box.url}/capabilities").json()["lanes"]["chat"]["context"] == 1024


def test_the_gguf_header_and_the_config_give_the_same_geometry(real_model):
    from_config = read_geometry(hub.fetched_snapshot(SMOL, None))
    assert read_geometry(Path(real_model)) == from_config == Geometry(full_values=30 * 2 * 3 * 64)


def test_short_flags_serve_and_wrong_ones_stop_nothing(box):
    listed = read_flag_list(subprocess.check_output([llamacpp_programs.program("llama-server"), "--help"], text=True))
    assert [name for name in llamacpp.SHORT_FLAGS.pattern.split("|") if f"--{name}" in listed] == []
    assert len([name for name in llamacpp.SHORT_FLAGS.pattern.split("|") if f"-{name}" in listed]) > 50
    quick = CHAT | {"accept": {"needle_tokens": [], "thinking": False}}
    box.roll_out({"chat": quick | {"args": {"ngl": 99, "np": 2, "t": 1, "fa": True, "kvu": False}}})
    pids = box.pids()
    assert box.run("plan", "--shape", box.shape({"chat": quick | {"args": {"tp": 2}}}), code=1)["refusals"]
    wrong_value = box.roll_out({"chat": quick | {"args": {"ctk": "q9_0"}}}, code=1)
    assert "Unsupported cache type: q9_0" in failed(wrong_value)["chat.flags"]
    assert box.pids() == pids
