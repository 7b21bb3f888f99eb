import json
from pathlib import Path

import pytest

from seatrial.base.errors import BadInput, CouldNotRun
from seatrial.base.memory_cap import capped_memory
from seatrial.models import hub
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import load_shape
from seatrial.scripts import fetch_shape
from seatrial.scripts.export_gguf import export_gguf

SPLIT = ["big/m-F16-00001-of-00002.gguf", "big/m-F16-00002-of-00002.gguf"]
REPOSITORY = ["README.md", "m-Q4_0.gguf", "m-Q4_K_M.gguf", "m-IQ4_0.gguf", "mmproj-Q4_0.gguf", *SPLIT]


@pytest.mark.parametrize(
    ("keys", "served", "files"),
    [('quantization = "q4_0"', "m-Q4_0.gguf", 1), (f'gguf_file = "{SPLIT[0]}"', SPLIT[0], 2)],
)
def test_a_gguf_repository_is_served_as_it_is_and_fetched_once(monkeypatch, tmp_path, keys, served, files):
    def download(repo, revision, names):
        for name in names:
            (tmp_path / "commit" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "commit" / name).write_text(name)
        return tmp_path / "commit"

    monkeypatch.setenv("SEATRIAL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hub, "list_files", lambda repo, revision: REPOSITORY)
    monkeypatch.setattr(hub, "download", download)
    lane = f'engine = "llamacpp"\ncommand = ["true"]\nmodel = "org/m-GGUF"\ncontext = 256\n{keys}'
    Path("s.toml").write_text(f'schema = 1\nboard = "cpu"\n[lanes.chat]\n{lane}')
    source = load_shape("s.toml")

    assert fetch_shape.fetch_shape(source).models == {"chat": [f"org/m-GGUF@commit {served}"]}
    model = Path(render_release(source).models["chat"])
    assert model.read_text() == served
    assert len(list(model.parent.glob("*.gguf"))) == files
    monkeypatch.delattr(hub, "list_files")
    assert fetch_shape.fetch_shape(source).models["chat"]


@pytest.mark.parametrize("quantization", [None, "q8_0", "f16"])
def test_an_unclear_choice_lists_the_files(quantization):
    with pytest.raises(BadInput, match=r"gguf_file.*m-Q4_K_M\.gguf"):
        hub.gguf_files("org/m", REPOSITORY, quantization, None)


def test_only_one_copy_of_the_weights_is_fetched():
    needed = ["config.json", "model.safetensors", "1_Pooling/config.json", "modeling.py"]
    copies = ["pytorch_model.bin", "onnx/model.onnx", "original/model.safetensors", "tf_model.h5"]
    assert hub.checkpoint_files(needed + copies) == needed
    assert hub.checkpoint_files(["pytorch_model.bin"]) == ["pytorch_model.bin"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architectures": ["Qwen3ForCausalLM"]}, "not Qwen3ForCausalLM"),
        ({"architectures": ["LlamaForCausalLM"], "rope_scaling": {"rope_type": "llama3"}}, "scaled RoPE"),
        ({"architectures": ["LlamaForCausalLM"]}, "not a whole checkpoint"),
    ],
)
def test_the_converter_refuses_what_it_might_get_wrong(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(BadInput, match=message):
        export_gguf(tmp_path, tmp_path / "out" / "m.gguf")
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("can't start new thread")])
def test_a_download_that_hits_the_memory_cap_is_not_blamed_on_the_network(monkeypatch, error):
    def download(*_, **__):
        raise OSError("the connection broke") from error

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(CouldNotRun, match=r"MiB that it may take beside live lanes"), capped_memory():
        hub.download("org/m", None, ["model.safetensors"])
