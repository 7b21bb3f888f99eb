"""`init --source`: Compose files, recipes and llama-swap configs."""

from pathlib import Path

import pytest

from seatrial.base.errors import BadInput
from seatrial.render.shapefile import load_shape
from seatrial.scripts.init_shape import init_shape
from seatrial.scripts.plan_rollout import plan_rollout
from tests.support.importing import from_file

DATA = Path(__file__).parents[1] / "data"
SERVICE = "services:\n  s:\n    image: vllm/vllm-openai\n"


@pytest.fixture(autouse=True)
def no_engine_or_token_of_this_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("HF_TOKEN", raising=False)


def from_data(name, **flags):
    return from_file((DATA / name).read_text(), f"old/{name}", **flags)


def test_a_compose_file_gives_a_lane_for_each_engine_and_lists_the_rest(tmp_path, monkeypatch):
    Path("old").mkdir()
    Path("old/.env").write_text("CHAT_LENGTH=2048\nCHAT_PORT=1\nHF_TOKEN=never-in-the-shape\n")
    monkeypatch.setenv("CHAT_PORT", "9100")
    written = from_data("init-compose.yaml", board="cuda")
    assert written.data["boot_order"] == ["bge", "writer"]
    assert written.argv("writer") == (
        "vllm serve acme/Writer-8B --served-model-name writer acme/Writer-8B --host 0.0.0.0 --port 8000"
        " --max-model-len 2048 --gpu-memory-utilization 0.7 --enable-prompt-tokens-details --speculative-config"
        """ '{"method":"ngram","limits":{"most":3}}' --note '$5 each'"""
    )
    assert written.argv("bge").endswith(
        "--ctx-size 2048 --metrics --embeddings --batch-size 1024 --ubatch-size 1024 --parallel 2"
    )
    writer, bge = written.lanes["writer"], written.lanes["bge"]
    assert (writer["secrets"], writer["gpus"], writer["env"]) == (["HF_TOKEN"], [1], {"SWITCH": "on", "TIME": "22:22"})
    assert (bge["model"], bge.get("mounts")) == ("./old/gguf/bge.gguf", None)
    assert "never-in" not in written.text
    assert "CHAT_LENGTH, CHAT_PORT" in written.text
    assert written.data["gateway"]["port"] == 9200
    for part in ("services.ui:", "port 9100", "cap_add", "restart", "volumes", "deploy.resources.limits"):
        assert part in written.not_carried
    assert plan_rollout(load_shape(written.result.shape)).verdict == "pass"


@pytest.mark.parametrize(
    "keys",
    [
        "command: org/m --max-model-len 512 --seed 1",
        "command: >\n      --model org/m\n      --max-model-len 512\n      --seed 1",
        "command: [org/m, --max-model-len, 512, --seed, 1]",
        "entrypoint: [vllm]\n    command: serve org/m --max-model-len 512 --seed 1",
        "entrypoint: ''\n    command: vllm serve org/m --max-model-len ${NO_A:-${NO_B-512}} ${NO_A:+-x} --seed 1",
        "environment: [N=512]\n    entrypoint: [bash, -c]\n"
        "    command: ['vllm serve org/m --max-model-len $$N --seed 1']",
        "entrypoint: [bash, /wrap.sh]\n    command: [vllm, serve, org/m, --max-model-len=512, --seed=1]",
    ],
)
def test_each_way_to_write_a_services_command(keys):
    written = from_file(f"{SERVICE}    {keys}\n")
    assert (written.lane["model"], written.lane["context"], written.lane["args"]) == ("org/m", 512, {"seed": 1})
    assert "command" not in written.lane
    assert ("`bash /wrap.sh`" in written.not_carried) == ("wrap.sh" in keys)


def test_services_with_one_name_or_a_profile_and_files_that_were_not_read():
    Path("source.override.yml").touch()
    service = "{image: vllm/vllm-openai, command: org/m --max-model-len 512, env_file: [gone.env]"
    written = from_file(
        f"include: [b.yml]\nservices:\n  a: {service}}}\n  b: {service}, profiles: [x]}}\n  c: {{extends: a}}"
    )
    assert [(name, lane.get("on_demand")) for name, lane in written.lanes.items()] == [("m", None), ("m-2", True)]
    for part in ("source.override.yml", "include", "services.c: it extends", "gone.env", "m-2: the name org/m"):
        assert part in written.not_carried
    written.release()


def test_a_source_for_a_gpu_gets_a_board_with_one():
    assert from_data("init-compose.yaml", board="").data["board"] == "cuda"
    assert from_data("init-recipe.yaml", board="").data["board"] == "spark"
    assert "the board cpu has none" in from_data("init-compose.yaml", board="cpu").not_carried


def test_a_recipe_is_filled_in_and_none_of_its_shell_is_run(tmp_path):
    written = from_data("init-recipe.yaml")
    assert written.argv() == (
        "vllm serve acme/Writer-8B --served-model-name writer acme/Writer-8B --host 127.0.0.1 --port 8000"
        " --revision abc123 --max-model-len 32768 --gpu-memory-utilization 0.7 --nnodes 2 --node-rank 0"
        """ --enable-prompt-tokens-details -tp 2 --speculative-config '{"method":"ngram","limits":{"most":3}}'"""
        " --uds /run/seatrial/writer.sock"
    )
    assert len(written.lane["workers"]) == 1
    assert (written.lane["image"], written.lane["env"]) == ("acme/vllm:1", {"SWITCH": "1"})
    for part in ("mods/patch-it", "pre_exec", "post_commands", "defaults.unused", "build_args"):
        assert part in written.not_carried
    assert not list(tmp_path.rglob("ran"))


@pytest.mark.parametrize(
    ("value", "defaults"),
    [
        ("""'{{"a": {{"b": {n}}}}}'""", "n: 3"),
        ("""'{"a": {"b": {n}}}'""", "n: 3"),
        ("'{table}'", """table: '{"a": {"b": 3}}'"""),
        ("'{table}'", """table: '{{"a": {{"b": 3}}}}'"""),
        ("'{table}'", "table: {a: {b: 3}}"),
    ],
)
def test_a_recipes_json_braces_are_plain_or_doubled(value, defaults):
    recipe = (
        f"container: vllm-node\ndefaults:\n  {defaults}\ncommand: |\n  vllm serve org/m --max-model-len 512 --j {value}"
    )
    written = from_file(recipe)
    assert written.lane["args"] == {"j": {"a": {"b": 3}}}
    assert "vllm-node is in no registry" in written.to_supply


@pytest.mark.parametrize(
    ("recipe", "context", "args"),
    [
        (
            "model: org/m\ndefaults: {max_model_len: 512, tensor_parallel: 1, enforce_eager: true, off: false}",
            512,
            {"tensor-parallel-size": 1, "enforce-eager": True},
        ),
        ("model: org/m:Q8_0\nruntime: llama-cpp\ndefaults: {ctx_size: 1024, parallel: 2}", 512, {"parallel": 2}),
    ],
)
def test_a_recipe_without_a_command_has_its_defaults_as_flags(recipe, context, args):
    lane = from_file(f"{recipe}\ncontainer: a/b").lane
    assert (lane["model"], lane["context"], lane["args"]) == ("org/m", context, args)


def test_a_llama_swap_config_gives_lanes_on_demand_with_their_aliases(tmp_path):
    written = from_data("init-llama-swap.yaml", board="cuda")
    lanes = written.release().shape.lanes
    assert {name: (lane.on_demand, lane.idle_s, lane.aliases) for name, lane in lanes.items()} == {
        "coder": (True, 900, ["gpt-4o"]),
        "coder-5-big": (True, 365 * 86_400, ["coder.5:Big", "large"]),
        "embed": (False, 600, []),
        "boxed": (True, 30, []),
    }
    assert (lanes["coder"].context, lanes["coder"].max_active, lanes["coder-5-big"].context) == (4096, 3, 16384)
    assert written.argv("coder").startswith("/opt/llama/llama-server --model /srv/gguf/coder.gguf --alias coder")
    assert written.argv("coder").endswith("""--parallel 2 --chat-template-kwargs '{"plain":true}'""")
    assert lanes["boxed"].model == "/srv/gguf/boxed.gguf"
    assert written.data["gateway"] == {"port": 8080, "bind": "127.0.0.1", "hold_s": 1200}
    assert "swordfish" not in written.text
    for part in (
        "models.remote:",
        "models.speech:",
        "filters",
        "cmdStop",
        "apiKeys",
        "groups",
        "preload: coder",
        "logLevel",
        "the image",
    ):
        assert part in written.not_carried
    assert plan_rollout(load_shape(written.result.shape)).verdict == "pass"


def test_a_shell_script_is_followed_as_a_shell_would(tmp_path):
    script = """\
        #!/bin/bash
        set -eu
        cd "$(dirname "$0")" || exit 1
        MODEL=${1:-m.gguf}; readonly PORT=8123; : "${LENGTH:=512}"
        SEED=1; unset SEED
        FLAGS="--jinja"; FLAGS+=" --seed ${SEED:-2}"
        set -a; GGML_A=1; set +a; GGML_B=1
        llama-server -m $MODEL -c $LENGTH --port $PORT $FLAGS
        exit 0
        vllm serve org/never
        """
    written = from_file(script, "bin/start")
    assert list(written.lanes) == ["m"]
    assert written.lane.items() >= {"model": "./bin/m.gguf", "context": 512, "env": {"GGML_A": "1"}}.items()
    assert (written.lane["args"], written.data["gateway"]["port"]) == ({"jinja": True, "seed": 2}, 8123)


def test_an_env_file_is_expanded_as_compose_does_and_gives_only_an_engines_variables():
    Path(".env").write_text("BASE=foo\nNAME=$BASE-x\nVLLM_RAW='a${BASE}c'\nVLLM_B=\"${NAME}\"\nOTHERS=hunter2\n")
    command = "org/m --max-model-len 512 --served-model-name ${NAME}"
    written = from_file(f"{SERVICE}    env_file: .env\n    command: {command}")
    assert (written.name, written.lane["env"]) == ("foo-x", {"VLLM_RAW": "a${BASE}c", "VLLM_B": "foo-x"})
    assert "BASE, NAME, OTHERS of .env" in written.not_carried
    assert "hunter2" not in written.text


def test_a_gpu_by_cdi_counts_and_shares_past_the_whole_are_named():
    service = "{image: vllm/vllm-openai, command: org/m --max-model-len 512, devices: [nvidia.com/gpu=1, /dev/dri]}"
    written = from_file(f"services:\n  a: {service}\n  b: {service}", board="")
    assert (written.data["board"], written.lane["gpus"]) == ("cuda", [1])
    assert "no other device" in written.not_carried
    assert "adds up to 1.84" in written.to_supply


def laughs(count=9):
    return "a0: &a0 [x, x, x, x, x, x, x, x, x, x]\n" + "".join(
        f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(count)
    )


def doubling(prefix, reference):
    return f"{prefix}:\n  m0: x\n" + "".join(
        f"  m{n + 1}: '{reference.replace('N', str(n)) * 10}'\n" for n in range(12)
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (laughs() + "services: {s: {command: *a9}}", "aliases written out.*past the limit"),
        (
            "a0: &a0 {k: v}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 10}]}}\n" for n in range(9)),
            "past the limit",
        ),
        (f"a: &a {'x' * 100_000}\nservices: [{'*a, ' * 1000}]", "past the limit"),
        ("services: &loop {s: *loop}", "nested deeper"),
        ("services:\n" + "- " * 2000, "nested deeper"),
        (doubling("macros", "${mN}") + "models: {m: {cmd: 'llama-server ${m12}'}}", "expand past the limit"),
        (doubling("defaults", "{mN}") + "command: vllm serve {m12}", "expand past the limit"),
        ("macros: {a: '${a}'}\nmodels: {m: {cmd: '${a}'}}", "macro a uses itself"),
        (
            "services: !!python/object/apply:os.system ['touch ran']",
            "line 1: the tag !!python/object/apply:os.system is not read",
        ),
        (f"{SERVICE}    image: other", "line 4: the key 'image' is given twice"),
        ("services:\n\ts: 1", "line 2: .*Indent with spaces"),
        ("model: a\n---\nmodel: b", "2 YAML documents"),
        ("services: [a]", "services must be a table"),
        (f"{SERVICE}    command: [org/m, {{a: 1}}]", "each item of command must be text"),
        (f"{SERVICE}    command: sleep infinity", "`sleep infinity` starts no vLLM"),
        ("model: org/m\nruntime: sglang", "its runtime is 'sglang'"),
        ("services: {a: {depends_on: [b]}, b: {depends_on: [a]}}", "circle"),
        ("```yaml\nmodel: a", "line 1: a Markdown fence"),
        ("services:\n\u00a0\u00a0s: 1", "line 2: it has a non-breaking space"),
        ("", "not a Compose file"),
        ("apiVersion: v1\nkind: Pod", "not a Compose file"),
    ],
    ids=lambda value: value[:30],
)
def test_a_file_that_cannot_be_read_is_refused_with_its_cause(tmp_path, text, cause):
    Path("source.yaml").write_text(text)
    with pytest.raises(BadInput, match=f"(?s){cause}"):
        init_shape(source="source.yaml")
    assert [path.name for path in tmp_path.iterdir()] == ["source.yaml"]


@pytest.mark.parametrize("name", ["init-compose.yaml", "init-recipe.yaml", "init-llama-swap.yaml"])
def test_a_file_from_windows_gives_the_same_shape(name):
    text = (DATA / name).read_text()
    assert from_file("\ufeff" + text.replace("\n", "\r\n")).text == from_file(text).text
