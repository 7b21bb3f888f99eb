import json
import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from seatrial.adapt.request import TrainSettings
from seatrial.base.errors import BadInput
from seatrial.models.adapter_folder import WEIGHTS
from seatrial.scripts.peft_train import TrainOptions, main, peft_train
from tests.ml import tiny, toy
from tests.ml.conftest import SETTINGS, write_data
from tests.support.servers import free_port

SHORT = TrainSettings(lr=5e-3, epochs=3, batch_size=8)


def command(base, data, out, *flags):
    argv = ["--base", base, "--data", data, "--out", out, "--lr=5e-3", "--device=cpu", *flags]
    return [sys.executable, "-m", "seatrial.scripts.peft_train", *map(str, argv)]


def metrics(folder):
    return json.loads((folder / "peft_metrics.json").read_text())


def assert_same_weights(first, second):
    torch.testing.assert_close(load_file(first / WEIGHTS), load_file(second / WEIGHTS), atol=2e-3, rtol=0)


@pytest.mark.parametrize(("kind", "qlora"), [("llama", True), ("qwen3", False), ("gemma2", False), ("gemma3", True)])
def test_each_family_learns_with_lora_or_qlora(tmp_path, monkeypatch, kind, qlora):
    from seatrial.adapt import training

    layers, wrap = set(), training.with_lora
    monkeypatch.setattr(
        training,
        "with_lora",
        lambda base, *rest: layers.update(type(m).__name__ for m in base.modules()) or wrap(base, *rest),
    )
    data = write_data(tmp_path / "data", toy.task(range(32)))
    result = peft_train(tiny.save(tmp_path / "base", kind), data, tmp_path / "out", replace(SHORT, qlora=qlora))
    stored = metrics(tmp_path / "out")
    assert ("Linear4bit" in layers) == qlora == ("bitsandbytes" in stored["versions"])
    assert (stored["status"], stored["adapter"], len(stored["losses"])) == ("done", result.adapter, 12)
    assert result.heldout_loss < stored["losses"][0] - 0.1


def test_a_killed_run_resumes_to_the_same_adapter(base, trained):
    out = trained / "again"
    with subprocess.Popen(command(base, trained, out, "--epochs=6", "--batch-size=16", "--checkpoint-every=3")) as run:
        while not (out / "checkpoint.pt").exists():
            assert run.poll() is None
            time.sleep(0.01)
        run.kill()
    assert metrics(out)["status"] == "running"
    with pytest.raises(BadInput, match="other settings"):
        peft_train(base, trained, out, SHORT)
    result = peft_train(base, trained, out, SETTINGS)
    assert metrics(out)["resumed_at"] >= 3
    assert result.adapter == metrics(trained / "adapter")["adapter"]


def test_two_processes_learn_what_one_does(base, tmp_path):
    data = write_data(tmp_path / "data", toy.task(range(17)))  # the last batch leaves one process without a row
    peft_train(base, data, tmp_path / "one", SHORT)
    world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    argv = command(base, data, tmp_path / "two", "--epochs=3", "--batch-size=8")
    runs = [subprocess.Popen(argv, env=os.environ | world | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    assert [run.wait(300) for run in runs] == [0, 0]
    assert metrics(tmp_path / "two")["processes"] == 2
    assert metrics(tmp_path / "two")["losses"] == pytest.approx(metrics(tmp_path / "one")["losses"], abs=1e-3)
    assert_same_weights(tmp_path / "one", tmp_path / "two")


def test_a_loss_that_is_no_number_fails_and_leaves_no_adapter(tmp_path):
    broken = tiny.save(tmp_path / "base", edit=lambda model: model.model.norm.weight.fill_(torch.nan))
    result = peft_train(broken, write_data(tmp_path / "data", toy.task(range(8))), tmp_path / "out", SHORT)
    assert (result.exit_code, metrics(tmp_path / "out")["status"]) == (1, "diverged")
    assert not (tmp_path / "out" / WEIGHTS).exists()


def test_another_run_replaces_an_adapter_only_when_asked(base, trained):
    before, other = metrics(trained / "adapter")["adapter"], replace(SHORT, epochs=0.1, seed=1)
    with pytest.raises(BadInput, match="--replace"):
        peft_train(base, trained, trained / "adapter", other)
    assert peft_train(base, trained, trained / "adapter", other, TrainOptions(replace=True)).adapter != before


def test_show_labels_marks_what_is_learnt(base, trained, capsys):
    assert main(["--base", base, "--data", str(trained), "--show-labels"]) == 0
    assert "Log pink 100<|im_end|>\n<|im_start|>assistant\n⟦Entry pink noted<|im_end|>⟧" in capsys.readouterr().out
