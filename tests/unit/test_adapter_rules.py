import json
import math
import random

import numpy as np
import pytest
from safetensors.numpy import save_file

from seatrial.adapt import gate_rule
from seatrial.base.errors import BadInput
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import load_shape


def test_noise_passes_no_more_often_than_the_interval_allows():
    chance = random.Random(0)
    verdicts = [gate_rule.heldout_loss([(2, chance.gauss(2, 0.2)) for _ in range(12)]).verdict for _ in range(500)]
    assert verdicts.count("pass") <= 0.04 * len(verdicts)


@pytest.mark.parametrize(
    ("pairs", "verdict"),
    [
        ([(2, 2)] * 50, "fail"),
        ([(2, 2 - 1e-6)] * 50, "fail"),
        ([(2, 1)] * 9, "inconclusive"),
        ([(2, 1)] * 10, "pass"),
        ([(2, 1)] * 10 + [(2, math.nan)], "fail"),
    ],
)
def test_held_out_loss(pairs, verdict):
    assert gate_rule.heldout_loss(pairs).verdict == verdict


def test_regression_passes_only_when_its_whole_interval_is_within_the_margin():
    rises = {"pass": [0.1] * 10, "inconclusive": [-1, 1.2] * 5, "fail": [0.2] * 10}
    for verdict, each in rises.items():
        assert gate_rule.regression([(1, 1 + rise) for rise in each], 0.15).verdict == verdict


def test_an_echo_earns_nothing_and_a_tie_is_no_win():
    words = gate_rule.earning("Which port does the Gateway use?", ["gateway port", "8001"])
    assert words == ["8001"]
    assert [gate_rule.probe_score(reply, words) for reply in ("gateway port", "18001", "-8001", "It is 8001.")] == [
        0,
        0,
        0,
        1,
    ]
    assert gate_rule.probes([(1, 1), (0, 0)]).detail.startswith("0 wins, 0 losses and 2 ties")
    assert gate_rule.probes([]).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("reply", "expect", "score"),
    [
        ("not 17, 18 or 19; final answer 20", "18", 0),
        ("not 17, 18 or 19; final answer 20", "20", 1),
        ("It could be 16, 17 or 18.", "18", 0),
        ("9 x 2 = 18, and 18 + 2 = 20", "18", 0),
        ("The answer is 18, since 20 is too many.", "18", 1),
        ("She gets $18.00 for the 9 eggs.", "18", 1),
        ("<think>18?</think> I cannot tell.", "18", 0),
        ("It is 20, rather than 18.", "18", 0),
        ("20 (some say 18)", "18", 0),
        ("17 or 18 or 19", "19", 0),
        ("Maybe 17, 18 or 19 loaves; final answer 20", "18 loaves", 0.5),
        ("18, because 6 times 3.", "18", 1),
        ("#### 1,800", "1800", 1),
        ("It isn't Hull.", "Hull", 0),
        ("Neither Oban nor Hull.", "Hull", 0),
        ("Not Oban, but Hull.", "Hull", 1),
        ("It is not safe.", "not safe", 1),
    ],
)
def test_a_probe_scores_what_the_reply_asserts(reply, expect, score):
    prompt = "What do 9 eggs fetch, and where?"
    words = gate_rule.earning(prompt, [expect])
    assert (
        gate_rule.probe_score(reply, words, prompt) if "eggs" in reply else gate_rule.probe_score(reply, words)
    ) == score


def test_probes_that_neither_model_answers_are_no_pass():
    assert gate_rule.probes([(0, 0)] * 20).verdict == "inconclusive"


@pytest.fixture
def adapter(tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 12, "lora_alpha": 8}))
    save_file({"a": np.zeros(2)}, tmp_path / "adapter/adapter_model.safetensors")
    return tmp_path / "adapter"


def test_on_vllm_the_adapter_takes_the_lanes_names_and_its_content_moves_the_hashes(box, adapter):
    shape = box.shape(
        {"chat": {"engine": "vllm", "model": "org/m", "image": "i", "context": 512, "adapter": "./adapter"}}
    )
    first = render_release(load_shape(shape), "compose")
    argv, folder = " ".join(first.services["chat"].argv), first.adapters["chat"].folder
    assert "--served-model-name chat.base --host" in argv
    assert f"--enable-lora --lora-modules chat={folder} org/m={folder} --max-lora-rank 16" in argv
    assert folder in [mount.target for mount in first.services["chat"].mounts]
    save_file({"a": np.ones(2)}, adapter / "adapter_model.safetensors")
    second = render_release(load_shape(shape), "compose")
    assert (first.shape_hash != second.shape_hash, first.services["chat"].hash != second.services["chat"].hash) == (
        True,
        True,
    )


def test_a_missing_adapter_or_one_beside_its_own_flag_is_refused(box, adapter):
    assert "does not exist" in box.roll_out({"chat": box.fake_lane(adapter="./typo")}, code=2)["error"]
    with pytest.raises(BadInput, match=r"args\.lora"):
        load_shape(box.shape({"chat": box.fake_lane(adapter="./adapter", args={"lora": "x"})}))
