import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

from seatrial import e2m3
from seatrial.base import paths
from seatrial.base.errors import BadInput
from seatrial.kv import tap
from seatrial.kv.corpus import Corpus, Window, reaching
from seatrial.kv.formats import round_e2m3
from seatrial.models import causal_lm
from seatrial.models.checkpoint import Checkpoint
from seatrial.models.overlay import SCALES_SHARD
from seatrial.models.scales import read_scales
from seatrial.scripts.kv_calibrate import CalibrateOptions, kv_calibrate, main
from seatrial.scripts.render_report import render_report
from tests.ml import tiny

SHORT = CalibrateOptions(context=128, max_tokens=256)
PARAGRAPHS = paths.packaged("sample_text.txt").read_text().split("\n\n")
OUT = Path("out")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"))


def written(name, text):
    Path(name).write_text(text)
    return Path(name)


@pytest.mark.parametrize(
    ("kind", "layers", "name"),
    [
        ("qwen3", [0, 1], "model.layers.{layer}.self_attn.{side}_scale"),
        ("gemma2", [0, 1], "model.layers.{layer}.self_attn.{side}_scale"),
        ("gemma3", [0, 1], "model.layers.{layer}.self_attn.{side}_scale"),
        ("qwen3_next", [1], "model.layers.{layer}.self_attn.{side}_scale"),
        ("nemotron_h", [1, 4], "backbone.layers.{layer}.mixer.{side}_proj.{side}_scale"),
    ],
)
def test_each_family_gets_the_names_that_vllm_expects(tmp_path, kind, layers, name):
    result = kv_calibrate(tiny.save(tmp_path / kind, kind), OUT, options=SHORT)
    assert result.verdict == "pass"
    names = {name.format(layer=layer, side=side) for layer in layers for side in "kv"}
    assert set(load_file(result.overlay / SCALES_SHARD)) == names
    assert {side.shape for side in read_scales(result.scales).sides().values()} == {(2, 16)}
    values = len(layers) * 2 * 2 * 16
    assert [each["bytes_per_token"] for each in result.formats.values()] == [values] * 2 + [values * 6 // 8] * 2
    assert all(0 < each["kl"] < 0.01 for each in result.formats.values())


def test_the_statistics_are_those_of_k_after_rope_in_the_models_own_cache(llama):
    text, heldout = written("a.txt", "\n\n".join(PARAGRAPHS[:2])), written("b.txt", PARAGRAPHS[3])
    scales = read_scales(kv_calibrate(llama, OUT, text, heldout, CalibrateOptions(context=100)).scales)
    model = causal_lm.load_model(Checkpoint.find(llama), torch.device("cpu"))
    tokenizer = tiny.tokenizer()
    tokens = torch.tensor(tokenizer.encode(PARAGRAPHS[0] + "\n\n") + tokenizer.encode(PARAGRAPHS[1]))
    caches = [model(window[None], use_cache=True)[1] for window in tokens.split(100)]
    for (layer, side), measured in scales.sides().items():
        states = torch.cat([getattr(each.layers[layer], {"k": "keys", "v": "values"}[side])[0] for each in caches], 1)
        np.testing.assert_allclose(measured.amax, states.detach().abs().amax(1), rtol=1e-5)
    assert scales.tokens == len(tokens)


def test_the_torch_rounding_is_the_reference_codec():
    values = torch.cat([torch.arange(-9, 9, 1 / 32), 3 * torch.randn(10_000, generator=torch.manual_seed(0))])
    assert (round_e2m3(values).numpy() == e2m3.decode(e2m3.encode(values.numpy()))).all()


def test_the_six_bit_cache_is_not_hurt_by_a_huge_channel_of_k_that_q_makes_up_for(tmp_path):
    def stretch(factor):
        def edit(model):
            for attention in (layer.self_attn for layer in model.model.layers):
                attention.k_proj.weight[::8] *= factor  # both channels of one RoPE pair in each head
                attention.q_proj.weight[::8] /= factor

        return tiny.save(tmp_path / str(factor), edit=edit, initializer_range=0.2)

    plain, stretched = (kv_calibrate(stretch(factor), OUT, options=SHORT).formats["e2m3"]["kl"] for factor in (1, 16))
    assert stretched == pytest.approx(plain, rel=0.25)


def test_the_formats_that_a_user_could_pick_instead_are_scored_on_request(tmp_path):
    model = tiny.save(tmp_path / "m", head_dim=64, initializer_range=0.1)
    formats = kv_calibrate(model, OUT, options=CalibrateOptions(128, 256, compare=True)).formats
    peers = [formats[name] for name in ("q8_0", "e2m3", "q5_1", "q4_0")]
    assert [8 * peer["bytes_per_token"] / 512 for peer in (formats["int8"], *peers)] == [8.5, 8.5, 6, 6, 4.5]
    assert 0 < formats["int8"]["kl"] < formats["q5_1"]["kl"] < formats["q4_0"]["kl"]
    assert formats["q8_0"]["kl"] < formats["e2m3"]["kl"] < formats["q4_0"]["kl"]


def test_scales_from_before_the_rotation_mean_what_they_meant(llama):
    first = kv_calibrate(llama, OUT, options=CalibrateOptions(128, 256, compare=True))
    older = json.loads(first.scales.read_text())
    for side in (side for layer in older["layers"].values() for side in layer.values()):
        del side["rotated"]
    again = kv_calibrate(
        llama, Path("again"), options=CalibrateOptions(128, 256, imported=written("old.json", json.dumps(older)))
    )
    assert again.formats["e2m3"] == first.formats["e2m3-unrotated"] != first.formats["e2m3"]


def test_scale_one_is_shown_to_saturate_on_the_layer_that_is_too_large(tmp_path, capsys):
    def enlarge(model):
        model.model.layers[1].self_attn.v_proj.weight *= 10_000
        model.model.layers[1].self_attn.o_proj.weight /= 100

    argv = ["--model", tiny.save(tmp_path / "m", edit=enlarge), "--out", "out", "--context", "128", "--json"]
    assert main([*argv, "--max-tokens", "512"]) == 0
    formats = json.loads(capsys.readouterr().out)["formats"]
    assert formats["fp8"]["kl"] > 10 * formats["fp8-calibrated"]["kl"]
    assert formats["fp8"]["saturation"] > 0.1 > formats["fp8-calibrated"]["saturation"]
    assert [formats["fp8"]["worst_layers"][0][key] for key in ("layer", "side")] == [1, "v"]
    assert main([*argv, "--max-tokens", "512", "--max-kl", "1e-9"]) == 1
    assert "e2m3-amax" in render_report().page.read_text()


@pytest.mark.parametrize(("asked", "scored", "stored"), [(0, 128, 128), (32, 32, 32), (256, 256, 128)])
def test_imported_scales_hold_only_as_far_as_they_were_both_calibrated_and_scored(llama, asked, scored, stored):
    first = kv_calibrate(llama, OUT, options=SHORT)
    again = kv_calibrate(llama, Path("again"), options=CalibrateOptions(asked, 256, imported=first.scales))
    assert (again.context, read_scales(again.scales).context) == (scored, stored)


def test_scales_are_imported_from_mjolnirs_form_and_bound_to_a_quantized_copy(llama, tmp_path):
    first = kv_calibrate(llama, OUT, options=SHORT)
    with pytest.raises(BadInput, match="not a quantized copy"):
        kv_calibrate(llama, OUT, options=CalibrateOptions(served_model=tiny.save(tmp_path / "other", seed=1)))
    copy = tiny.save(tmp_path / "copy", edit=lambda model: model.model.layers.bfloat16())
    options = CalibrateOptions(128, 256, imported=OUT / "kv_scales.mjolnir.json", served_model=copy)
    again = kv_calibrate(llama, Path("again"), options=options)
    assert again.formats["e2m3"] == again.formats["e2m3-amax"] == first.formats["e2m3-amax"]
    assert read_scales(again.scales).fingerprint == Checkpoint.find(copy).fingerprint
    assert (again.overlay / "model.safetensors").resolve() == Path(copy, "model.safetensors")
    with pytest.raises(BadInput, match="no 2 x 16 scales for layer 4"):
        kv_calibrate(tiny.save(tmp_path / "h", "nemotron_h"), OUT, options=CalibrateOptions(imported=first.scales))


@pytest.mark.parametrize(
    ("kind", "edit", "cause"),
    [
        ("mamba", None, "no attention"),
        ("hybrid_without_attention", None, "no attention"),
        ("llama", lambda model: model.model.layers[1].self_attn.v_proj.weight.fill_(torch.nan), "Layer 1 gave a NaN"),
        ("llama", lambda model: model.model.embed_tokens.weight[100:].fill_(torch.nan), "Layer 0 gave a NaN"),
        ("llama", lambda model: model.lm_head.weight.fill_(torch.nan), "NaN logits"),
    ],
)
def test_a_model_that_cannot_be_calibrated_writes_nothing(tmp_path, kind, edit, cause):
    with pytest.raises(BadInput, match=cause):
        kv_calibrate(tiny.save(tmp_path / "model", kind, edit=edit), OUT, options=SHORT)
    assert not OUT.exists()


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", " \n\n", "empty"),
        ("a.jsonl", "", "empty"),
        ("a.txt", PARAGRAPHS[3], "the same as --text"),
        ("a.txt", f"{PARAGRAPHS[3]}\n" * 2, "in the held-out text too"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', "line 2: it has neither"),
        ("a.jsonl", '{"text": null}\n{"text": 7}', "line 2: its `text` is 7"),
        ("a.jsonl", '{"text": "a"}\n{"text"', "line 2: not valid JSON"),
    ],
)
def test_text_that_cannot_be_used_writes_nothing(llama, name, text, cause):
    with pytest.raises(BadInput, match=cause):
        kv_calibrate(llama, OUT, written(name, text), written("held.txt", PARAGRAPHS[3]))
    assert not OUT.exists()
    assert not paths.evidence().exists()


def test_the_model_and_other_peoples_files_are_never_written_over(llama):
    (OUT / "overlay").mkdir(parents=True)
    made = kv_calibrate(llama, Path("made"), options=SHORT).scales
    before = made.read_bytes()
    assert kv_calibrate(llama, made.parent, options=CalibrateOptions(64, 256, max_kl=0)).verdict == "fail"
    assert made.read_bytes() == before
    (made.parent / "overlay" / "mine.txt").touch()
    Path("theirs").mkdir()
    made.with_name("kv_scales.mjolnir.json").replace("theirs/kv_scales.json")
    for out in (Path(llama), Path(llama, "scales"), OUT, made.parent, Path("theirs"), made / "inside"):
        with pytest.raises(BadInput, match="--out"):
            kv_calibrate(llama, out)


def test_messages_go_through_the_template_and_windows_hold_no_padding():
    rows = [{"Text": PARAGRAPHS[0]}, {"messages": [{"role": "user", "content": PARAGRAPHS[1]}]}]
    tokenizer, text = tiny.tokenizer(), written("a.JSONL", "\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)))
    windows = list(Corpus(tokenizer, text, written("b.txt", PARAGRAPHS[3]), 64, 10**6).calibration())
    assert {len(each.tokens) for each in windows[:-1]} == {64}
    seen = tokenizer.decode([token for each in windows for token in each.tokens])
    assert seen == f"{PARAGRAPHS[0]}\n\n<|im_start|>user\n{PARAGRAPHS[1]}<|im_end|>\n"


def test_a_short_text_reaches_the_end_of_the_context(llama):
    positions = [each.positions for each in reaching([Window(list(range(100)))], 1000, 16)]
    assert {at for each in positions for at in each} == set(range(1000))
    text, heldout = written("a.txt", PARAGRAPHS[0][:100]), written("b.txt", PARAGRAPHS[3])
    near, far = (
        read_scales(kv_calibrate(llama, OUT, text, heldout, CalibrateOptions(each)).scales) for each in (64, 4096)
    )
    assert near.layers[0].v.amax == far.layers[0].v.amax
    assert near.layers[0].k.amax != far.layers[0].k.amax


def test_an_infinite_logit_is_not_scored_as_no_error(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path / "model"))
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor([3]), torch.inf))
    with pytest.raises(BadInput, match="infinite"):
        tap.run(model, Window([1, 2]), lambda _, values: values)
