"""Adapters on real llama.cpp."""

import json
import shutil
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from seatrial.base import paths
from seatrial.client import logprobs
from seatrial.client.api import Server
from seatrial.models import causal_lm, gguf_lora
from seatrial.models.adapter_folder import WEIGHTS
from seatrial.models.checkpoint import Checkpoint
from seatrial.scripts.check_evidence import check_evidence
from seatrial.scripts.eval_gate import GateOptions, eval_gate
from seatrial.scripts.export_gguf import export_adapter
from tests.ml import toy
from tests.support.box import failed

TOLERANCE = 0.01  # total variation, on every prompt


def lane(model, **keys):
    accept = {"needle_tokens": [], "known_answers": [{"prompt": "Say red 8", "expect": "red"}]}
    keys["args"] = {"threads": 1, **keys.get("args", {})}  # other tests share the cores
    return {"chat": {"engine": "llamacpp", "model": str(model), "context": 256, "accept": accept, **keys}}


def test_served_log_probabilities_are_pefts_and_only_with_q_and_k_reordered(box, real_model, monkeypatch):
    checkpoint = Checkpoint.find("HuggingFaceTB/SmolLM2-135M-Instruct")
    words, network = causal_lm.load_tokenizer(checkpoint), causal_lm.load_model(checkpoint, torch.device("cpu"))
    torch.manual_seed(0)
    model = peft.get_peft_model(network, peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.1 if "q_proj" in name or "k_proj" in name else 0.01)
    model.save_pretrained(box.folder / "adapter")
    prompts = [words(text)["input_ids"] for text in logprobs.prompts()[:8]]
    with torch.no_grad():
        tops = [model(torch.tensor([each])).logits[0, -1].softmax(-1).topk(logprobs.TOP) for each in prompts]
    expected = [{words.decode([token]): float(share) for share, token in zip(*top, strict=True)} for top in tops]

    def distances(name):
        export_adapter(box.folder / "adapter", checkpoint.folder, box.folder / name)
        keys = {"args": {"lora": str(box.folder / name)}, "accept": {"needle_tokens": [], "known_answers": []}}
        box.roll_out(lane(checkpoint.name, **keys))
        served = logprobs.read_tops(Server(box.url), "chat", prompts)
        return [logprobs.distance(ours, theirs) for ours, theirs in zip(served, expected, strict=True)]

    assert max(distances("right.gguf")) < TOLERANCE
    monkeypatch.setattr(gguf_lora, "interleave_rotary", lambda weight, heads: weight)
    assert max(distances("unordered.gguf")) > 10 * TOLERANCE


def test_adapt_serves_what_it_trained_and_repeats_only_what_changed(box, base, real_model):
    corpus = toy.write(box.folder / "corpus.jsonl", toy.task(range(100, 220)))
    mix = toy.write(box.folder / "mix.jsonl", toy.general(range(100, 180)))
    general = toy.write(box.folder / "general.jsonl", toy.general(range(300, 324)))
    argv = [
        "adapt",
        "--corpus",
        corpus,
        "--shape",
        box.shape(lane(base)),
        "--lr",
        0.003,
        "--epochs",
        8,
        "--regression",
        general,
        *("--mix", mix, "--batch-size", 8, "--max-tokens", 64, "--seed", 1),
    ]
    (box.folder / "adapter").mkdir()
    assert "would be lost" in box.run(*argv, "--out", ".", code=2)["error"]
    first = box.run(*argv)
    assert "serve.chat.adapter.served" in [check["name"] for check in first["checks"]]
    assert box.ask(prompt="Log blue 506") == "Entry blue noted"
    settings = json.loads(Path(first["folder"], "adapter", "peft_metrics.json").read_text())["settings"]
    assert (settings["batch_size"], settings["max_tokens"], settings["seed"]) == (8, 64, 1)
    assert "The adapter answers " in first["outcome"]

    before = box.pids()
    again = box.run(*argv)
    assert (again["skipped"], again["hashes"]) == (["export", "train", "gate"], first["hashes"])
    toy.write(general, [toy.chat(f"Log red {n}", "red it is") for n in range(600, 612)])
    refused = box.run(*argv, code=1)
    assert (refused["skipped"], list(failed(refused))) == (["export", "train"], ["gate.regression"])
    assert box.pids() == before
    waived = box.run(*argv, "--waive", "chat.adapter", "--reason", "a trial")
    assert [check["name"] for check in waived["checks"] if check["waived"]] == ["gate.regression"]
    assert "serve.rollout" in [check["name"] for check in waived["checks"]]
    assert box.run(*argv, "--margin", 100)["skipped"] == ["export", "train"]
    assert check_evidence().problems == []

    box.run("report")
    page = (box.evidence / "report.html").read_text()
    assert all(each in page for each in first["hashes"].values())
    assert "not run" in page
    assert "loss, nats a token by step" in page


def test_bad_probes_and_settings_are_refused_before_training(box, base):
    corpus = toy.write(box.folder / "corpus.jsonl", toy.task(range(100, 220)))
    probes = toy.write(box.folder / "probes.jsonl", [{"prompt": "Is it red or blue?", "expect": ""}])
    argv = ["--corpus", corpus, "--shape", box.shape(lane(base)), "--probes", probes, "--out", "work", "--epochs", 0.1]
    assert "needs `prompt` or `messages`, and `expect`" in box.run("adapt", *argv, code=2)["error"]
    assert "--batch-size at 1" in box.run("adapt", *argv, "--batch-size", 0, code=2)["error"]
    spread = {"chat": box.fake_lane(engine="vllm", model=str(base), workers=["worker"], args={"tp": 2})}
    refused = box.run("adapt", "--corpus", corpus, "--shape", box.shape(spread), "--out", "work", code=2)
    assert "an adapter is not served over several boxes" in refused["error"]
    assert not (box.folder / "work").exists()


def test_adapt_takes_a_tables_own_columns(box, base):
    (box.folder / "intents.csv").write_text("text,category\nLog red 1,red\n")
    argv = ["--corpus", "intents.csv", "--shape", box.shape(lane(base)), "--out", "work"]
    refused = box.run("adapt", *argv, "--prompt-column", "text", "--answer-column", "category", code=2)
    assert "too few sources" in refused["error"]
    assert "Log red 1" in "".join(file.read_text() for file in (box.folder / "work" / "data").glob("*.jsonl"))


def test_a_rollout_needs_the_gate_of_that_adapter_and_base_and_proof_that_it_answers(box, base, trained, real_model):
    adapter, keys = trained / "adapter", {"adapter": str(trained / "adapter")}
    assert box.run("plan", "--shape", box.shape(lane(base, **keys)), code=1)["refusals"]
    assert "not been gated" in failed(box.roll_out(lane(base, **keys), code=1))["chat.adapter.gate"]
    box.roll_out(lane(base, **keys), "--waive", "chat.adapter", "--reason", "a trial")
    eval_gate(base, adapter, trained, GateOptions(regression=str(trained / "general.jsonl")))
    live = box.roll_out(lane(base, **keys))["live"]

    # The engine loads the file that it is given, and that file changes nothing.
    served, still = next(paths.home().glob("adapters/*/*.gguf")), shutil.copytree(adapter, box.folder / "still")
    save_file({name: each * 0 for name, each in load_file(still / WEIGHTS).items()}, still / WEIGHTS)
    box.run("down")
    export_adapter(still, Path(base), served)
    assert list(failed(box.roll_out(lane(base, **keys), code=1))) == ["chat.adapter.served"]
    served.unlink()
    box.roll_out(lane(base, **keys))

    before, other = box.pids(), transformers.AutoModelForCausalLM.from_pretrained(base)
    other.model.norm.weight.data += 0.01
    other.save_pretrained(shutil.copytree(base, box.folder / "other"))
    assert list(failed(box.roll_out(lane(box.folder / "other", **keys), code=1))) == ["chat.adapter.base"]
    config = adapter / "adapter_config.json"
    config.write_text(config.read_text().replace('"lora_alpha": 16', '"lora_alpha": 99'))
    assert "chat.adapter.gate" in failed(box.roll_out(lane(base, **keys), code=1))
    assert box.pids() == before

    box.roll_out(lane(base))
    shutil.rmtree(adapter)
    assert box.run("rollback")["live"] == live
    assert box.ask(prompt="Log blue 506") == "Entry blue noted"
