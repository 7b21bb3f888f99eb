import json
from dataclasses import replace

import pytest

from seatrial.base.errors import BadInput
from seatrial.client.messages import READ_FILE
from seatrial.models import causal_lm
from seatrial.models.adapter_folder import AdapterFolder, read_gate
from seatrial.models.checkpoint import Checkpoint
from seatrial.scripts.eval_gate import GateOptions, eval_gate
from seatrial.scripts.peft_train import peft_train
from tests.ml import tiny, toy
from tests.ml.conftest import SETTINGS, write_data


def gate(base, data, **options):
    return eval_gate(base, data / "adapter", data, GateOptions(regression=str(data / "general.jsonl"), **options))


def not_passed(result):
    return {check.name: check.verdict for check in result.checks if check.verdict != "pass"}


def test_a_good_adapter_passes_on_one_load_and_its_verdict_names_the_hashes(base, trained, monkeypatch):
    loads, load = [], causal_lm.load_model
    monkeypatch.setattr(causal_lm, "load_model", lambda *given, **more: loads.append(1) or load(*given, **more))
    probes = toy.write(trained / "probes.jsonl", [{"prompt": "Log red 504", "expect": "Entry red noted"}])
    result, stored = gate(base, trained, probes=str(probes)), read_gate(trained / "adapter")
    assert (result.verdict, stored.verdict, len(loads)) == ("pass", "pass", 1)
    assert (stored.base, stored.adapter) == (
        Checkpoint.find(base).fingerprint,
        AdapterFolder.read(trained / "adapter").hash,
    )
    assert stored.data == json.loads((trained / "adapter" / "peft_metrics.json").read_text())["data"]
    assert [check.name for check in result.checks] == ["heldout_loss", "follows_prompts", "regression", "probes"]
    assert result.checks[0].figures["low"] > 0


TASK, GENERAL = toy.task(range(100, 196)), toy.general(range(100, 164))
BAD = {
    "untrained": (TASK, replace(SETTINGS, lr=0, epochs=0.1), "heldout_loss"),
    "shuffled": (toy.shuffled(TASK) + GENERAL, SETTINGS, "follows_prompts"),
    "wrecking": (TASK + toy.general(range(100, 164), shift=1), SETTINGS, "regression"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_adapter_fails(base, tmp_path, kind):
    rows, settings, check = BAD[kind]
    data = write_data(tmp_path / "data", rows)
    peft_train(base, data, data / "adapter", settings)
    result = gate(base, data)
    assert (result.exit_code, read_gate(data / "adapter").verdict) == (1, "fail")
    assert not_passed(result)[check] == "fail"
    assert ("heldout_loss" in not_passed(result)) == (kind == "untrained")  # the loss alone would pass the others


def test_ordinary_chats_among_the_held_out_rows_do_not_vouch_for_shuffled_answers(base, tmp_path):
    data = write_data(tmp_path / "data", BAD["shuffled"][0])
    toy.write(data / "heldout.jsonl", toy.task(range(200, 224)) + toy.general(range(200, 296)))
    peft_train(base, data, data / "adapter", SETTINGS)
    assert not_passed(gate(base, data))["follows_prompts"] == "fail"


def test_accuracy_is_shown_on_labels_that_the_prompt_lists_and_without_probes_on_the_held_out_rows(base, trained):
    rows = [{"prompt": f"Log {word} 504", "expect": word} for word in ("red", "green")]
    assert (
        "gets 2 of 2 right" in gate(base, trained, probes=str(toy.write(trained / "p.jsonl", rows))).checks[-1].detail
    )
    check = gate(base, trained).checks[-1]
    assert (check.name, check.verdict, check.figures["count"]) == ("accuracy", "pass", 24)
    assert check.figures["adapter"] > 0.8 > 0.2 > check.figures["base"]


def test_a_probes_tools_reach_the_model(base, trained, monkeypatch):
    given, render = [], causal_lm.render_chat
    monkeypatch.setattr(causal_lm, "render_chat", lambda *args, **more: given.append(more) or render(*args, **more))
    probes = toy.write(trained / "p.jsonl", [{"prompt": "Log red 504", "expect": "red", "tools": [READ_FILE]}])
    gate(base, trained, probes=str(probes))
    assert [more["tools"] for more in given if more.get("add_generation_prompt")] == [[READ_FILE]]


def test_probes_that_get_worse_fail(base, trained):
    (trained / "probes.csv").write_text("Question;Answer\nLog red 504;it is\n")
    assert not_passed(gate(base, trained, probes=str(trained / "probes.csv"))) == {"probes": "fail"}


def test_too_few_rows_are_inconclusive_and_so_are_many_of_one_source(base, trained):
    for rows in (toy.task(range(200, 205)), [row | {"source": "one"} for row in toy.task(range(200, 230))], []):
        toy.write(trained / "heldout.jsonl", rows)
        assert gate(base, trained).exit_code == 3


def test_rows_that_were_trained_on_are_refused_even_from_another_export(base, trained):
    toy.write(trained / "train.jsonl", [])
    toy.write(trained / "heldout.jsonl", [*toy.task(range(200, 220)), toy.chat("LOG  pink 100", "Another answer")])
    with pytest.raises(BadInput, match=r"line 21: .* was trained on"):
        gate(base, trained)


def test_another_base_is_refused(trained, tmp_path):
    with pytest.raises(BadInput, match="does not fit this base"):
        gate(tiny.save(tmp_path / "other"), trained)
