import contextlib
import functools
import re
from pathlib import Path

import pytest
import tomlkit
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from seatrial.base.errors import BadInput
from seatrial.render.shapefile import choose_shape, load_shape
from seatrial.spec.board import Machine, can_act_as, detect_board, load_board
from seatrial.spec.shape import Shape

GOOD = """\
schema = 1
board = "cpu"
[lanes.chat]
engine = "llamacpp"
model = "org/model"
context = 1024
"""
SECOND = '[lanes.embed]\nengine = "vllm"\ntask = "embed"\nmodel = "org/e"\ncontext = 512\n'


def load(text, arm=""):
    Path("mine.toml").write_bytes(text.encode() if isinstance(text, str) else text)
    return load_shape("mine.toml", arm)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GOOD.replace("context", "contxt"), "lanes.chat.contxt: unknown key. Did you mean 'context'?"),
        (GOOD.replace("engine", "Engine"), "lanes.chat.Engine: unknown key. Did you mean 'engine'?"),
        (GOOD.replace("1024", '"1k"'), "lanes.chat.context: got '1k'. Write a whole number."),
        (GOOD.replace("1024", "true"), "lanes.chat.context: got True. Write a whole number."),
        (GOOD.replace("1024", "1000"), "lanes.chat.context: llama.cpp serves multiples of 256. Use 1024."),
        (GOOD.replace("llamacpp", "llama.cpp"), "lanes.chat.engine: 'llama.cpp' is not allowed. Did you mean"),
        (GOOD.replace('"cpu"', '"orrin"'), "board: No board is named 'orrin'. Did you mean 'orin'?"),
        (GOOD.replace("org/model", "a b/c"), "lanes.chat.model: write a repository as ORG/NAME"),
        (GOOD.replace("lanes.chat", "lanes.gateway"), "lanes.gateway: that name is taken"),
        (GOOD.replace("lanes.chat", 'lanes."../x"'), "'../x' is not allowed"),
        (GOOD.replace("schema = 1", "schema = 2"), "schema: 2 is not allowed"),
        ('boot_order = ["chat"]\n' + GOOD + SECOND, "boot_order: lane 'embed' is missing. Add it"),
        ('boot_order = ["chatt"]\n' + GOOD, "boot_order: 'chatt' is not a lane. Did you mean 'chat'?"),
        ('boot_order = ["chat", "chat"]\n' + GOOD, "boot_order: 'chat' is listed twice"),
        (GOOD + "port = 8001\n", "lanes.chat.port: port 8001 clashes with the gateway"),
        (GOOD + "port = 9\n" + SECOND + "port = 9\n", "lanes.embed.port: port 9 clashes with lane 'chat'"),
        (GOOD + '[arms.a]\nlane = "cht"\n', "arms.a.lane: 'cht' is not a lane. Did you mean 'chat'?"),
        (GOOD + '[arms.a]\nlane = "chat"\nmodle = "x"\n', "arms.a.modle: unknown key. Did you mean 'model'?"),
        (GOOD + "args = { ctx-size = 9 }\n", "lanes.chat.args.ctx-size: Seatrial sets this flag from `context`"),
        (GOOD + "args = { seed = 2026-12-25 }\n", "lanes.chat.args.seed: dates, inf and nan cannot be flags"),
        (GOOD + 'args = { x = "\\u0000" }\n', "lanes.chat.args.x: holds a NUL"),
        (GOOD + 'env = { HF_TOKEN = "hf_1" }\n', "lanes.chat.env.HF_TOKEN: a shape holds no secret"),
        (GOOD + 'mounts = [{ source = "a", targt = "/a" }]\n', "mounts[0].targt: unknown key. Did you mean 'target'?"),
        (GOOD + "accept = { needle_tokens = [1000] }\n", "a needle and its reply must fit. Use at most 960."),
        (GOOD + 'env = { RO = "hf_0123456789abcdef" }\n', "lanes.chat.env.RO: a shape holds no secret"),
        (GOOD + 'secrets = ["LLAMA_API_KEY"]\n', "lanes.chat.secrets: the gateway holds the key"),
        (GOOD + 'quantization = "q8"\n', "lanes.chat.quantization: 'q8' is not a GGUF type. Did you mean 'q8_0'?"),
        (GOOD + "context = 2\n", "not valid TOML"),
        (GOOD + "args = { x = " + "[" * 40 + "]" * 40 + " }\n", "nested deeper than the limit of 32"),
        (GOOD.encode("utf-16"), "not UTF-8 text"),
        pytest.param(GOOD + "#" * 2**20, "larger than the limit of 1 MiB", id="large"),
    ],
)
def test_a_mistake_is_refused_with_the_file_the_key_and_a_remedy(text, message):
    with pytest.raises(BadInput, match=f"mine.toml: .*{re.escape(message)}"):
        load(text)


def test_the_hash_follows_values_not_layout():
    windows = ("\ufeff# a comment\n" + GOOD.replace("1024", "1_024")).replace("\n", "\r\n")
    assert load(windows).hash == load(GOOD).hash != load(GOOD.replace("1024", "2048")).hash


def test_an_arm_replaces_keys_and_merges_args_env_and_memory():
    lane = load_shape("orin-associate", "w4a16").shape.lanes["associate"]
    assert lane.model.endswith("W4A16")
    assert (lane.args["quantization"], lane.args["max-num-seqs"]) == ("compressed-tensors", 2)
    assert (lane.memory.consumed_gib, lane.memory.kv_bytes_per_token) == (22.82, 6144)


def test_an_arm_may_spell_a_flag_another_way():
    text = GOOD + 'args = { cache-ram = 1 }\n[arms.a]\nlane = "chat"\nargs = { "--cache_ram" = 2 }\n'
    assert load(text, "a").shape.lanes["chat"].args == {"cache-ram": 2}


def test_a_local_shape_hides_a_built_in_one():
    Path("shapes").mkdir()
    Path("shapes/cpu-small.toml").write_text(GOOD)
    assert choose_shape(board="cpu").shape.lanes["chat"].model == "org/model"


def test_a_board_that_contradicts_the_shape_is_refused():
    with pytest.raises(BadInput, match="is 'cpu', not 'orin'"):
        choose_shape(board="orin", shape="cpu-small")


@pytest.mark.parametrize(
    ("machine", "board"),
    [
        (Machine("NVIDIA Jetson AGX Orin Developer Kit", ("Orin (nvgpu)",)), "orin"),
        (Machine("NVIDIA Jetson AGX Thor Developer Kit", ("NVIDIA Thor",)), "thor"),
        (Machine("NVIDIA Jetson Thor Developer Kit", ("NVIDIA Thor",)), "thor"),
        (Machine("NVIDIA Jetson Orin Nano Developer Kit", ("Orin (nvgpu)",)), "orin-nano"),
        (Machine("NVIDIA Jetson Xavier NX Developer Kit"), "cpu"),
        (Machine("", ("NVIDIA GB10",)), "spark"),
        (Machine("", ("NVIDIA GeForce RTX 4090",)), "cuda"),
        (Machine("Raspberry Pi 5 Model B"), "cpu"),
        (Machine(), "cpu"),
    ],
)
def test_board_detection(machine, board):
    assert detect_board(machine) == board
    assert can_act_as(machine, load_board("cpu"))
    assert choose_shape(board=board).shape.board == board


def mistakes_in(text):
    with pytest.raises(BadInput) as raised:
        load(text)
    return [line.partition("mine.toml: ")[2] for line in str(raised.value).splitlines()]


def test_all_mistakes_are_reported_in_one_run():
    text = """
board = "orrin"
boot_order = ["chat", "embd", "third"]
[lanes.chat]
engine = "llamacpp"
modle = "org/model"
context = 1000
memory_fraction = 0.5
args = { ctx-size = 9, port = 1 }
env = { HF_TOKEN = "x" }
[lanes.embed]
engine = "vllm"
task = "embed"
model = "org/e"
context = "1k"
quantization = "q8_0"
[lanes.third]
engine = "llama.cpp"
model = "org/m"
quantization = "q8_0"
[arms.a]
lane = "chat"
quantization = "q8"
"""
    found = mistakes_in(text)
    assert sorted(line.partition(":")[0] for line in found) == [
        *("arms.a.quantization", "board", "boot_order", "lanes.chat.args.ctx-size", "lanes.chat.args.port"),
        *("lanes.chat.context", "lanes.chat.env.HF_TOKEN", "lanes.chat.memory_fraction", "lanes.chat.modle"),
        *("lanes.embed.context", "lanes.embed.quantization", "lanes.third.context", "lanes.third.engine", "schema"),
    ]
    assert "schema: missing. Add `schema = 1` as the first line." in found
    assert "lanes.third.context: missing. Add a line such as `context = 8192`." in found


def leaves(table, keys=()):
    for key, value in table.items():
        yield from leaves(value, (*keys, key)) if isinstance(value, dict) else [(*keys, key)]


def test_one_wrong_value_is_reported_as_one_mistake():
    text = GOOD + 'port = 8001\nquantization = "q4_0"\naccept = { reply_tokens = 32, needle_tokens = [990] }\n'
    text += SECOND + "memory_fraction = 0.1\nport = 8002\n[gateway]\nport = 9000\n"
    load(text)
    for *owners, key in leaves(tomlkit.parse(text).unwrap()):
        data = tomlkit.parse(text).unwrap()
        functools.reduce(dict.get, owners, data)[key] = True if key != "schema" else "1"
        assert [line.partition(":")[0] for line in mistakes_in(tomlkit.dumps(data))] == [".".join([*owners, key])]


def test_a_flood_of_mistakes_is_cut_short():
    assert len(mistakes_in(GOOD + "".join(f"key{number} = 1\n" for number in range(500)))) == 51


KEYS = ["schema", "board", "boot_order", "gateway", "lanes", "arms", "ab", "chat", "lane", "engine", "model", "context"]
KEYS += ["args", "env", "mounts", "accept", "known_answers", "memory", "port", "task", "[key]", "Bad Name"]
VALUES = st.recursive(
    st.sampled_from([1, 256, True, "chat", "vllm", "cpu", "", 0.5]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=6,
)


@given(st.sampled_from([(), ("lanes",), ("lanes", "chat"), ("arms", "a")]), st.sampled_from(KEYS), VALUES)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_any_wrong_value_is_a_message_and_what_loads_is_wholly_valid(table, key, value):
    data = tomlkit.parse(GOOD + '[arms.a]\nlane = "chat"\n').unwrap()
    functools.reduce(dict.get, table, data)[key] = value
    with contextlib.suppress(BadInput):
        shape = load(tomlkit.dumps(data)).shape
        assert shape.written() == Shape.model_validate(data).written()  # no stand-in gets through


def test_the_boot_timeout_leaves_room_and_a_written_one_stays_in_the_hash():
    def loaded(line):
        Path("s.toml").write_text(
            f'schema = 1\nboard = "cpu"\n[lanes.a]\nengine = "vllm"\nmodel = "m"\ncontext = 9\n{line}'
        )
        shape = load_shape("s.toml").shape
        return shape.lanes["a"].boot_timeout_s, shape.written()["lanes"]["a"].get("boot_timeout_s")

    lines = ("", "boot_timeout_s = 600", "boot_timeout_s = 1800")
    assert [*map(loaded, lines)] == [(1800, None), (600, None), (1800, 1800)]
