"""The files that a lane names: fetched once, mounted, and missed before anything stops."""

import json
import os
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

from seatrial.base.errors import BadInput, CouldNotRun
from seatrial.box.preflight import require_files
from seatrial.models import hub as hub_cache
from seatrial.models import hub_lookup
from seatrial.models.checkpoint import INDEX, Checkpoint
from seatrial.models.gguf_support import CheckpointFiles, pooling, require_convertible, rope_theta
from seatrial.render.shapefile import load_shape
from seatrial.scripts import fetch_shape
from seatrial.scripts.export_gguf import export_gguf
from seatrial.scripts.plan_rollout import plan_rollout
from tests.support.fake_hub import COMMIT
from tests.unit.test_budget_of_models import LLAMA_8B, MISTRAL, REMOTE, budget, checkpoint, gguf_model, release_of


def missing_file(lane, runtime="process"):
    release = release_of("cpu", runtime, chat=lane)
    try:
        require_files(release, load_shape("s.toml").copied_files)
    except BadInput as error:
        return str(error)
    return None


@pytest.mark.parametrize("runtime", ["process", "compose"])
@pytest.mark.parametrize(
    ("engine", "args"),
    [
        ("llamacpp", {"md": "/f/draft.gguf"}),
        ("llamacpp", {"chat_template_file": "/f/draft.gguf"}),
        ("llamacpp", {"lora-scaled": "/f/draft.gguf:0.5"}),
        ("llamacpp", {"lora": ["/f/draft.gguf"]}),
        ("vllm", {"chat-template": "/f/draft.gguf"}),
        ("vllm", {"speculative-config": {"model": "/f/draft.gguf"}}),
        ("vllm", {"lora-modules": ["mine=/f/draft.gguf"]}),
    ],
)
def test_a_file_that_a_flag_names_must_exist(runtime, engine, args):
    Path("files").mkdir()
    lane = REMOTE | {"engine": engine, "args": args, "mounts": [{"source": "files", "target": "/f"}]}
    assert "files/draft.gguf does not exist" in missing_file(lane, runtime)
    Path("files/draft.gguf").touch()
    assert missing_file(lane, runtime) is None


@pytest.mark.parametrize("template", ["{{ messages[0].content }} / x", "template_chatml.jinja"])
def test_a_template_that_is_no_file_of_the_box(template):
    assert missing_file(REMOTE | {"args": {"chat-template": template}}) is None


def test_a_relative_path_in_a_flag_does_not_start_at_the_shape():
    Path("chat.jinja").touch()
    assert "give a file beside the shape in `mounts`" in missing_file(
        REMOTE | {"args": {"chat-template": "./chat.jinja"}}
    )


def test_every_part_of_a_model_must_exist():
    lane = gguf_model(*LLAMA_8B, "m-00001-of-00003.gguf")
    Path("m-00003-of-00003.gguf").touch()
    assert "m-00002-of-00003.gguf does not exist" in missing_file(lane)
    Path("m-00002-of-00003.gguf").touch()
    assert missing_file(lane) is None
    assert "name the first part" in missing_file(lane | {"model": "./m-00002-of-00003.gguf"})
    sharded = checkpoint({})
    Path("model/model.safetensors").rename("model/model-1.safetensors")
    Path("model/model.safetensors.index.json").write_text('{"weight_map": {"a": "model-2.safetensors"}}')
    assert "model-2.safetensors does not exist" in missing_file(sharded)
    assert missing_file(REMOTE | {"args": {"tokenizer": str(Path("model").absolute())}}) is None
    assert "does not exist" in missing_file(lane | {"model": "./x-00001-of-00000.gguf"})
    assert "x-00001-of-00000.gguf does not exist" in plan_rollout(load_shape("s.toml")).warnings[0]


def test_a_gguf_without_its_ending_is_served_and_counted():
    lane = gguf_model(*LLAMA_8B, "sha256-6a0746a1") | {"context": 8192}
    assert release_of("cpu", chat=lane).models["chat"] == str(Path("sha256-6a0746a1").absolute())
    assert (missing_file(lane), budget(lane).lanes["chat"].holds_gib) == (None, 1.2)
    assert "served as it is" in missing_file(lane | {"quantization": "q4_0"})


def test_a_local_projector_is_required_mounted_and_part_of_the_hash():
    lane = gguf_model(*LLAMA_8B) | {"mmproj": "proj.gguf"}
    assert "lanes.chat.mmproj" in missing_file(lane)
    Path("proj.gguf").write_text("one")
    service, path = release_of(chat=lane).services["chat"], str(Path("proj.gguf").absolute())
    assert f"--mmproj {path}" in " ".join(service.argv)
    assert (path, path) in [(mount.source, mount.target) for mount in service.mounts]
    Path("proj.gguf").write_text("another")
    assert release_of(chat=lane).services["chat"].hash != service.hash
    with pytest.raises(BadInput, match="mmproj: this key is for llamacpp"):
        release_of(chat=REMOTE | {"mmproj": "proj.gguf"})


def fetch(lane):
    release, hub = release_of("cpu", chat=lane | {"command": ["true"]}), os.environ["HF_ENDPOINT"]
    files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub)
    with patch.multiple(constants, ENDPOINT=hub, HUGGINGFACE_CO_URL_TEMPLATE=files):  # the library reads it only once
        assert fetch_shape.main(["--shape", "./s.toml"]) == 0
    return release.services["chat"].argv


def test_a_repositorys_projector_is_fetched_once(hub):
    hub.add("org/m", {"m.gguf": b"model", "mmproj-F16.gguf": b"projector", "mmproj-F32.gguf": b"larger"})
    lane = REMOTE | {"engine": "llamacpp", "mmproj": "mmproj-F16.gguf"}
    argv = fetch(lane)
    assert Path(argv[argv.index("--mmproj") + 1]).read_text() == "projector"
    fetch(lane)
    assert hub.downloads == ["org/m/m.gguf", "org/m/mmproj-F16.gguf"]
    release_of("cpu", chat=lane | {"mmproj": "mmproj-f16.gguf", "command": ["true"]})
    assert "Did you mean 'mmproj-F16.gguf'?" in plan_rollout(load_shape("s.toml")).refusals[0].detail


@pytest.mark.parametrize("is_lagging_mirror", [False, True])
def test_a_model_is_fetched_from_the_commit_that_the_hub_holds(hub, tmp_path, is_lagging_mirror):
    files = {"1_Pooling/config.json": b"{}", "config.json": b"{}", "model.safetensors": b"weights"}
    hub.add("org/m", files)
    hub.is_lagging_mirror = is_lagging_mirror
    fetch(REMOTE)
    (repository,) = (tmp_path / "cache").rglob("models--org--m/snapshots")
    assert {name: (repository / COMMIT / name).read_bytes() for name in files} == files
    assert (repository.parent / "refs" / "main").read_text() == COMMIT  # by which an offline engine finds it


def test_a_hub_that_stalls_on_its_list_of_files_hangs_neither_a_plan_nor_a_fetch(hub, monkeypatch):
    hub.add("org/m", {"config.json": b"{}"})
    hub.may_list.clear()
    monkeypatch.setattr(hub_lookup, "TIMEOUT_S", 0.2)
    monkeypatch.setattr(hub_cache, "LISTING_TIMEOUT_S", 0.2)
    with pytest.raises(CouldNotRun, match="the hub cannot be reached"):
        hub_lookup.look_up("org/m", None)
    with pytest.raises(CouldNotRun, match=r"Cannot fetch org/m: the hub did not list its files in 0\.2 s"):
        hub_cache.fetch_snapshot("org/m", None)


def test_only_the_copy_of_mistrals_weights_that_the_lane_loads_is_downloaded(hub):
    hub.add("org/m", {name: name.encode() for name in MISTRAL})
    fetch(REMOTE)
    assert sorted(hub.downloads) == [f"org/m/{name}" for name in sorted(MISTRAL[:3])]
    fetch(REMOTE | {"args": {"load-format": "safetensors"}})
    assert sorted(hub.downloads) == [f"org/m/{name}" for name in sorted(MISTRAL)]


@pytest.mark.parametrize(
    "names", [["config.json", "1_Pooling/config.json"], ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]]
)
def test_each_link_of_a_hub_snapshot_leads_to_a_mount(names):
    snapshot = Path("repo/snapshots/abc").absolute()
    Path("repo/blobs").mkdir(parents=True)
    for number, name in enumerate(names):
        Path(f"repo/blobs/{number}").write_text(name)
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).symlink_to(os.path.relpath(f"repo/blobs/{number}", (snapshot / name).parent))
    keys = {"engine": "llamacpp", "model": str(snapshot / names[0])} if "gguf" in names[0] else {"model": str(snapshot)}
    mounts = release_of(chat=REMOTE | keys).services["chat"].mounts
    inside = next(mount.target for mount in mounts if mount.source == str(snapshot))
    sources = {mount.target: mount.source for mount in mounts}
    for name in names:
        leads_to = os.path.normpath(Path(inside, name).parent / (snapshot / name).readlink())
        assert Path(sources[leads_to]).read_text() == name


def module(kind, path=""):
    return {"type": f"sentence_transformers.models.{kind}", "path": path}


SMOLLM_TOKENIZER = {"pre_tokenizer": {"pretokenizers": [{"type": "Digits"}, {"type": "ByteLevel"}]}}
LLAMA = {"config.json": {"architectures": ["LlamaForCausalLM"], "rope_theta": 1e5}, "model.safetensors": 1}
LLAMA["tokenizer.json"] = SMOLLM_TOKENIZER
BERT = {"config.json": {"architectures": ["BertModel"]}, "model.safetensors": 1}
BERT |= {"tokenizer.json": {"normalizer": {"lowercase": True}}, "pool/config.json": {"pooling_mode_mean_tokens": True}}
BERT["modules.json"] = [module("Transformer"), module("Pooling", "pool"), module("Normalize")]
TWO_SHARDS = {"weight_map": {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}}
ONE_SHARD = {"model.safetensors": None, "model-00001-of-00002.safetensors": 1}


def files(base, changes=None, **config):
    merged = base | (changes or {}) | {"config.json": base["config.json"] | config}
    return {name: body for name, body in merged.items() if body is not None}


WRONG = [
    (files(LLAMA, ONE_SHARD), "a shard of its weights is missing"),
    (
        files(LLAMA, ONE_SHARD | {"model.safetensors.index.json": TWO_SHARDS}),
        "model-00002-of-00002.safetensors is missing",
    ),
    (files(LLAMA, rope_theta=None), "does not guess rope_theta"),
    (files(LLAMA, rope_parameters={"rope_theta": 5e5}), "does not guess rope_theta"),
    (files(LLAMA, rope_scaling={"type": "default"}, rope_parameters={"rope_type": "yarn"}), "scaled RoPE"),
    (files(LLAMA, rope_theta=-5), "does not guess rope_theta"),
    (files(LLAMA, partial_rotary_factor=0.5), "only a part of each head"),
    (files(LLAMA, hidden_act="gelu"), "hidden_act is 'gelu'"),
    (files(BERT, hidden_act="relu"), "hidden_act is 'relu'"),
    (files(BERT, position_embedding_type="relative_key"), "relative positions"),
    (files(BERT, {"modules.json": [*BERT["modules.json"], module("Dense", "2_Dense")]}), "a Dense layer"),
    (
        files(BERT, {"pool/config.json": {"pooling_mode_mean_tokens": 1, "pooling_mode_max_tokens": 1}}),
        "mean_tokens, max",
    ),
    (files(BERT, {"pool/config.json": {"pooling_mode": ["cls", "mean"]}}), "this has cls, mean"),
    (files(BERT, {"modules.json": {"a": 1}}), "not a checkpoint's"),
]


@pytest.mark.parametrize(("repository", "message"), WRONG)
def test_plan_refuses_what_would_be_converted_wrongly_before_its_download(hub, repository, message):
    hub.add("org/m", repository)
    release_of("cpu", chat=REMOTE | {"engine": "llamacpp", "command": ["true"]})
    plan = plan_rollout(load_shape("s.toml"))
    assert (plan.verdict, message in plan.refusals[0].detail) == ("fail", True), plan.refusals
    assert all(name.endswith(".json") for name in hub.downloads)


def test_sound_checkpoints_are_read_as_they_are_meant():
    for sound in (LLAMA, BERT, files(BERT, {"pool/config.json": {"pooling_mode": "cls"}}, hidden_act="gelu_new")):
        require_convertible(in_memory := CheckpointFiles("m", sound, sound.get))
    assert pooling(in_memory) == "cls"
    assert rope_theta({"rope_theta": 1e5, "rope_parameters": {"rope_type": "default"}}) == 1e5
    assert rope_theta({"rope_scaling": {"rope_theta": 5e5}}) == 5e5


@pytest.mark.parametrize(
    ("layers", "is_tied", "token_id", "problem"),
    [
        (2, True, 0, "no tensor for blk.1.attn_norm.weight"),
        (1, False, 0, "no tensor for output.weight"),
        (1, True, 2, "not a whole checkpoint .IndexError"),
    ],
)
def test_the_writer_misses_no_tensor_and_no_token(tmp_path, layers, is_tied, token_id, problem):
    sizes = dict.fromkeys(["max_position_embeddings", "hidden_size", "intermediate_size", "vocab_size"], 2)
    config = LLAMA["config.json"] | sizes | {"num_attention_heads": 1, "rms_norm_eps": 1e-5}
    tokenizer = SMOLLM_TOKENIZER | {"model": {"vocab": {"a": token_id}, "merges": ["a a"]}, "added_tokens": []}
    Path("config.json").write_text(json.dumps(config | {"num_hidden_layers": layers, "tie_word_embeddings": is_tied}))
    Path("tokenizer.json").write_text(json.dumps(tokenizer))
    save_file({"model.layers.0.input_layernorm.weight": np.ones(2)}, "model.safetensors")
    with pytest.raises(BadInput, match=problem):
        export_gguf(tmp_path, tmp_path / "m.gguf")


def test_a_misspelt_repository_does_not_make_the_hub_unreachable(hub):
    hub.add("org/m", LLAMA)
    with pytest.raises(hub_lookup.HubRefused, match="not a valid name"):
        hub_lookup.look_up("org/m--x", None)
    assert "config.json" in hub_lookup.look_up("org/m", None).sizes


@pytest.mark.parametrize("places", [[], {"a": 1}])
def test_an_index_that_lists_no_files_is_bad_input(tmp_path, places):
    Path(INDEX).write_text(json.dumps({"weight_map": places}))
    with pytest.raises(BadInput, match="weight_map"):
        assert Checkpoint("m", tmp_path).tensors


def test_a_config_that_is_no_json_fails_the_plan():
    release_of("cpu", chat=checkpoint({}) | {"command": ["true"]})
    Path("model/config.json").write_text('{"hidden_size": 1,}')
    assert "not valid JSON" in plan_rollout(load_shape("s.toml")).refusals[0].detail
