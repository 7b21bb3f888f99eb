import json
import subprocess
from pathlib import Path

import pytest
import tomlkit
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from seatrial.base import paths
from seatrial.base.errors import BadInput
from seatrial.engines import ENGINES
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import known_shapes, load_shape
from seatrial.scripts.render_compose import render_compose

BUILT_IN = [(name, arm) for name in known_shapes() for arm in ["", *load_shape(name).shape.arms]]
VLLM = {"engine": "vllm", "model": "org/m", "context": 4096, "image": "vllm"}
LLAMA = {"engine": "llamacpp", "model": "./m.gguf", "context": 512}


def shape(lanes, **keys):
    Path("s.toml").write_text(tomlkit.dumps({"schema": 1, "board": "cpu", **keys, "lanes": lanes}))
    return load_shape("s.toml")


def services(source):
    return YAML(typ="safe").load(render_compose(source).compose)["services"]


def as_compose_reads(compose_command, source):
    path = render_compose(source, Path("out")).path
    return json.loads(subprocess.check_output([*compose_command, "-f", path, "config", "--format", "json"]))["services"]


@pytest.mark.parametrize(("name", "arm"), BUILT_IN)
def test_compose_accepts_every_built_in_shape_and_arm(compose_command, name, arm):
    source = load_shape(name, arm)
    assert set(as_compose_reads(compose_command, source)) == {*source.shape.lanes, "gateway"}


ODD = st.lists(
    st.sampled_from(["$", "$$", "${HOME}", "$HOME", '"', "'", "\\", " ", "\n", "\r", "\t", "#", ": ", "no", "{}"])
    | st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=4),
    max_size=6,
).map("".join)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(ODD, min_size=8, max_size=8))
@example(["", "on", "1_000", "0o7", "12:30", "null", '{"a": "$b"}', "\x85\u2028\ufeff\x7f"])
def test_odd_text_survives_compose(compose_command, texts):
    args = {f"flag-{index}": text for index, text in enumerate(texts)}
    env = dict(zip(["NO", "on", "Y", "TRUE", "null", "_1", "e3", "A"], texts, strict=True))
    lane = as_compose_reads(compose_command, shape({"1e3": LLAMA | {"args": args, "env": env}}))["1e3"]
    # `config` prints a file that can be read again, so it doubles each literal $ once more.
    assert [word.replace("$$", "$") for word in lane["command"][-15::2]] == texts
    assert {key: value.replace("$$", "$") for key, value in lane["environment"].items()} == env


def test_the_orin_reference():
    found = services(load_shape("orin-associate"))
    assert [list(each.get("depends_on", [])) for each in found.values()] == [[], ["associate"], ["embed"], ["rerank"]]
    assert [name for name, each in found.items() if "ports" in each] == ["gateway"]
    assert found["gateway"]["ports"] == [{"host_ip": "127.0.0.1", "published": "8001", "target": 8001}]
    lane = found["associate"]
    assert (lane["runtime"], lane["ipc"], lane["restart"]) == ("nvidia", "host", "unless-stopped")
    assert lane["ulimits"] == {"memlock": -1, "stack": 67108864}
    assert lane["healthcheck"]["start_period"] == "1800s"
    assert "--max-model-len 1048576 --gpu-memory-utilization 0.7 " in " ".join(lane["command"])
    drafter = json.loads(lane["command"][lane["command"].index("--speculative-config") + 1])
    assert drafter["model"] == lane["command"][0] + "-DSpark"
    assert Path(found["rerank"]["volumes"][-1]["source"]).is_file()


def test_the_spark_reserves_its_gpu():
    lane = services(load_shape("spark-associate"))["associate"]
    assert "runtime" not in lane
    assert lane["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


def test_only_set_knobs_render_and_each_kind_of_value_has_its_form():
    args = {"on": True, "off": False, "many": [1, "b"], "dash": "-x", "table": {"a": [True]}}
    argv = render_release(shape({"a": VLLM | {"args": args}}), "compose").services["a"].argv
    assert " ".join(argv) == (
        "vllm serve org/m --served-model-name a org/m --host 0.0.0.0 --port 8000 --max-model-len 4096 "
        "--gpu-memory-utilization 0.8 --enable-prompt-tokens-details "
        '--on --no-off --many 1 b --dash=-x --table {"a":[true]}'
    )


@pytest.mark.parametrize(("args", "size"), [({}, 512), ({"-np": 3}, 1536), ({"parallel": 3, "kv-unified": True}, 512)])
def test_each_llamacpp_slot_gets_the_whole_context(args, size):
    assert f"--ctx-size {size} " in " ".join(render_release(shape({"a": LLAMA | {"args": args}})).services["a"].argv)


def test_the_largest_lane_boots_first():
    lanes = {"small": VLLM | {"memory_fraction": 0.1}, "large": VLLM | {"memory_fraction": 0.6}}
    assert render_release(shape(lanes)).lanes == ["large", "small"]


@pytest.mark.parametrize("runtime", ["compose", "process"])
def test_changing_one_lane_moves_no_other_hash(runtime):
    def hashes(lanes, **keys):
        return {name: each.hash for name, each in render_release(shape(lanes, **keys), runtime).services.items()}

    before = hashes({"a": VLLM, "b": LLAMA})
    edited = hashes({"a": VLLM | {"context": 8}, "b": LLAMA})
    assert [name for name in before if before[name] != edited[name]] == ["a"]
    grown = hashes({"new": VLLM, "a": VLLM, "b": LLAMA}, boot_order=["b", "new", "a"], gateway={"port": 9})
    assert [name for name in before if before[name] != grown[name]] == ["gateway"]


@pytest.mark.parametrize("edited", ["m.gguf", "template"])
def test_a_changed_file_moves_the_hash(edited):
    lanes = {"a": LLAMA | {"mounts": [{"source": "template", "target": "/t"}]}}
    for name in ("m.gguf", "template"):
        Path(name).write_text("one")
    before = render_release(shape(lanes)).services["a"].hash
    Path(edited).write_text("another")
    assert render_release(shape(lanes)).services["a"].hash != before


def test_rendering_is_deterministic_and_writes_no_state():
    assert len({render_compose(load_shape("orin-associate")).compose for _ in range(2)}) == 1
    assert not paths.home().exists()


def test_an_open_bind_needs_a_key_and_secrets_are_only_named(monkeypatch):
    source = shape({"a": VLLM | {"secrets": ["HF_TOKEN"]}}, gateway={"bind": "0.0.0.0"})
    with pytest.raises(BadInput, match=r"gateway\.bind"):
        render_compose(source)
    monkeypatch.setenv("SEATRIAL_API_KEY", "sesame-1")
    monkeypatch.setenv("HF_TOKEN", "sesame-2")
    text = render_compose(source).compose
    assert "sesame" not in text
    assert "${SEATRIAL_API_KEY:?" in text
    assert "${HF_TOKEN:?" in text


@pytest.mark.parametrize("board", ["orin", "orin-nano", "thor", "spark", "cuda"])
def test_each_gpu_board_has_a_llamacpp_image_and_its_command(board):
    Path("s.toml").write_text(tomlkit.dumps({"schema": 1, "board": board, "lanes": {"a": LLAMA}}))
    service = render_release(load_shape("s.toml")).services["a"]
    assert service.command == ["llama-server" if "jetson" in service.image else "/app/llama-server"]


def test_a_lanes_own_compile_cache_is_left_alone():
    own = {"source": ".", "target": "/root/.cache/vllm", "read_only": False}
    env = services(shape({"a": VLLM | {"mounts": [own], "env": {"TRITON_CACHE_DIR": "/t"}}}))["a"]["environment"]
    assert [env.get(name) for name in ENGINES["vllm"].COMPILE_CACHES] == [None, "/var/tmp/flashinfer", "/t"]


def test_automatic_tool_choice_needs_a_parser():
    with pytest.raises(BadInput, match="Set tool-call-parser too"):
        shape({"a": VLLM | {"args": {"enable-auto-tool-choice": True}}})
