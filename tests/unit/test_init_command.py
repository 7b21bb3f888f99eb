"""`init --command`: command lines as people paste them."""

import io
import json
import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seatrial.base.errors import BadInput
from seatrial.engines import ENGINES
from seatrial.engines.lane_draft import CommandFlags, LaneDraft
from seatrial.init.shell import commands
from seatrial.init.variables import Variables
from seatrial.models.hub_lookup import hub_token
from seatrial.render.shapefile import load_shape
from seatrial.scripts import init_shape
from tests.support.importing import from_command
from tests.unit.test_budget_of_models import LLAMA_8B, gguf_model

VLLM = "vllm serve org/m --max-model-len 4096"
LLAMA = "llama-server -m /models/m.gguf"
TOKEN = "hf_" + "a1" * 17


@pytest.fixture(autouse=True)
def no_engine_or_token_of_this_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("HF_TOKEN", raising=False)


@pytest.mark.parametrize(
    "pasted",
    [
        """vllm serve org/m --max-model-len 4096 -tp 2 --sc '{"n": 1}'""",
        """$ vllm serve "org/m" \\\n  --max-model-len=4096 \\\n  -tp=2 \\\n  --sc='{"n":1}'\n""",
        """vllm serve org/m \\\r\n --max_model_len 4K \\  \r\n -tp 2 \\\r\n --sc "{\\"n\\": 1}"\r\n""",
        """vllm serve org/m \\ --max-model-len 4096\\ -tp 2 \\ --sc '{"n": 1}'""",
        """vllm serve org/m\n  --max-model-len 4096  # short\n  # --enforce-eager \\\n  -tp 2\n  --sc '{"n":\n 1}'""",
        """```bash\nvllm serve org/m `# the model` \\\n --max-model-len 4096 ^\n -tp 2 --sc '{"n": 1}'\n```""",
        """nohup sudo -E vllm serve --max-model 4096 -tp 2 --sc '{"n": 1}' org/m &""",
        """python3 -u -m vllm.entrypoints.openai.api_server --model org/m --max-model-len 4096 -tp 2 --sc '{"n":1}'""",
        """M=org/m; MORE="-tp 2"\nvllm\u00a0serve $M --max-model-len ${LENGTH:-4096} $MORE --sc '{"n": 1}'""",
        """bash -lc "exec vllm serve org/m --max-model-len 4096 -tp 2 --sc '{\\"n\\": 1}'" """,
    ],
)
def test_every_way_to_paste_a_command_gives_the_same_lane(pasted):
    written = from_command(pasted)
    args = {"tp": 2, "--sc": {"n": 1}}
    assert written.lanes == {
        "m": {"engine": "vllm", "model": "org/m", "context": 4096, "memory_fraction": 0.89, "args": args}
    }
    assert written.not_carried == ""


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\0`$")), min_size=1, max_size=5))
def test_quoted_words_come_back_as_they_were(words):
    assert [command.words for command in commands(shlex.join(["x", *words]), Variables({}))] == [["x", *words]]


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("vllm", "-O3 -cc.mode 3 -ep --no-enable-prefix-caching --seed -1 --x 0.90 --y 007 --z 1e-5 --on true --l a 2"),
        ("vllm", """--j '{"a": null}' --chat-template '{{ x }}' --empty '' --tp 2"""),
        ("llamacpp", "-khad -fa auto --no-mmap -n -1 -ts 55,45 --temp 1.0 --grammar 'root ::= \"a\"' -nkvo"),
    ],
)
def test_flags_reach_the_engine_as_they_were_written(engine, flags):
    lane = LaneDraft()
    lane.add_flags(CommandFlags(shlex.split(flags)).flags, ENGINES[engine].render_args)
    assert ENGINES[engine].render_args(lane.keys["args"]) == shlex.split(flags)


def test_a_model_cards_snippet_gives_its_server_and_lists_the_rest(tmp_path):
    written = from_command(
        "# Install\npip install vllm && touch installed\n"
        f"export A=1\nB=2\nC='x y' {VLLM} --threads $(touch ran) --seed `touch ran` 2>&1 | tee log\n"
        'curl -X POST http://localhost:8000/v1/chat/completions \\\n --data \'{\n"model": "org/m"\n}\''
    )
    assert written.lane["env"] == {"A": "1", "C": "x y"}
    assert "args" not in written.lane
    for part in ("`pip install`", "`touch installed`", "`curl`", "`tee log`", "redirection", "--threads", "--seed"):
        assert part in written.not_carried
        assert part in written.text
    assert [path.name for path in tmp_path.iterdir()] == [written.result.shape.name]


@pytest.mark.parametrize(
    ("flags", "context", "total"),
    [  # each context is what llama.cpp build 9222 reports for these flags
        ("-c 1000", 1024, 1024),
        ("-c 8192 -np 2", 4096, 8192),
        ("--parallel 3 --ctx-size 4096", 1536, 4608),
        ("-c 2100 -np 4", 768, 3072),
        ("-c 4096 -np 2 -kvu", 4096, 4096),
        ("-c 4096 -no-kvu", 4096, 4096),
        ("-np 2", 4096, 8192),
        ("-c 0 -np 3", 2816, 8448),
        ("-c 20000 -np 1", 8192, 8192),
    ],
)
def test_llamacpps_context_is_shared_by_its_slots(flags, context, total):
    model = gguf_model("llama", LLAMA_8B[1] | {"context_length": 8192})["model"]
    written = from_command(f"llama-server -m {model} {flags}")
    assert written.lane["context"] == context
    assert f"--ctx-size {total} " in written.argv()


def test_llamacpps_variables_count_unless_a_flag_overrides_them():
    variables = (
        "LLAMA_ARG_CTX_SIZE=512 LLAMA_ARG_N_PARALLEL=4 LLAMA_ARG_EMBEDDINGS=1 LLAMA_ARG_RERANKING=0 LLAMA_ARG_JINJA=1"
    )
    lane = from_command(f"{variables} {LLAMA} -c 4096").lane
    assert (lane["context"], lane["task"], lane["env"]) == (1024, "embed", {"LLAMA_ARG_JINJA": "1"})


def test_flags_that_add_up_are_joined_and_of_others_the_last_counts():
    written = from_command(f"{LLAMA} -c 512 -ot a=CPU --temp 1 --override-tensor b=CPU --temp 2 -fa")
    assert written.lane["args"] == {"flash-attn": "on", "temp": 2, "override-tensor": "a=CPU,b=CPU"}
    assert "--temp: it is given twice" in written.not_carried


@pytest.mark.parametrize(
    ("flags", "file", "mmproj"),
    [
        ("", "m-Q4_K_M.gguf", "mmproj-F16.gguf"),
        (":ud-q4_k_xl --no-mmproj", "m-UD-Q4_K_XL.gguf", None),
        (":Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf", "mmproj-F16.gguf"),
    ],
)
def test_hf_names_the_files_that_llamacpp_would_download(hub, flags, file, mmproj):
    names = [
        "m-Q4_K_M",
        "m-UD-Q4_K_XL",
        "mmproj-BF16",
        "mmproj-F16",
        *(f"Q8_0/m-Q8_0-0000{n}-of-00002" for n in (1, 2)),
    ]
    hub.add("org/m-GGUF", {f"{name}.gguf": 100 for name in names})
    lane = from_command(f"llama-server -c 512 -hf org/m-GGUF{flags}").lane
    assert (lane["model"], lane["gguf_file"], lane.get("mmproj")) == ("org/m-GGUF", file, mmproj)
    with pytest.raises(BadInput, match=r"has no Q2_K file.*m-Q4_K_M"):
        from_command("llama-server -hf org/m-GGUF:Q2_K")


def test_without_the_hub_what_is_unknown_is_named_and_not_guessed():
    known = from_command("llama-server -c 512 -hf org/m:Q8_0")
    assert (known.lane["quantization"], known.lane["aliases"], known.to_supply) == ("q8_0", ["org/m:Q8_0"], "")
    unknown = from_command("llama-server -hf org/m:UD-Q4_K_XL")
    assert [line.partition(":")[0] for line in unknown.result.to_supply] == ["gguf_file", "context"]
    with pytest.raises(BadInput, match="context: missing"):
        unknown.release()


@pytest.mark.parametrize(
    ("command", "name", "aliases"),
    [
        (f"{VLLM} --served-model-name Big/Chat gpt-4o org/m", "chat", ["Big/Chat", "gpt-4o"]),
        (f"{VLLM} --served-model-name gateway", "gateway-2", ["gateway"]),
        ("vllm serve /data/My_Model --max-model-len 512", "my_model", ["/data/My_Model"]),
        (f"{LLAMA} -c 512 -a 'one,Two Words'", "one", ["Two Words"]),
    ],
)
def test_the_names_that_clients_sent_keep_working(command, name, aliases):
    written = from_command(command)
    assert (written.name, written.release().shape.lanes[name].aliases) == (name, aliases)


@pytest.mark.parametrize(
    ("command", "port", "was_open"),
    [
        (VLLM, 8000, True),
        (f"{VLLM} --host localhost --port 9000", 9000, False),
        (f"{LLAMA} -c 512", 8080, False),
        (f"{LLAMA} -c 512 --host 192.168.1.4", 8080, True),
        (f"docker run -p 127.0.0.1:11:8000 vllm/vllm-openai {VLLM}", 11, False),
        (f"docker run -p12:9 vllm/vllm-openai {VLLM} --port 9", 12, True),
        (f"docker run --net=host vllm/vllm-openai {VLLM} --port 9", 9, True),
    ],
)
def test_the_gateway_takes_the_old_port_on_loopback(command, port, was_open):
    written = from_command(command)
    assert written.release().url == f"http://127.0.0.1:{port}"
    assert ("set gateway.bind" in written.text) == was_open


@pytest.mark.parametrize(
    ("command", "secrets"),
    [
        (f"HF_TOKEN=VALUE {VLLM}", ["HF_TOKEN"]),
        (f"{VLLM} --hf-token VALUE", ["HF_TOKEN"]),
        (f"{VLLM} --api-key VALUE --note VALUE", None),
        (f"{VLLM} --api-key -VALUE", None),
        (f"TS_AUTHKEY=VALUE HF_TOKEN_READ=VALUE PER_TOKEN_SCALE=1 {VLLM}", ["TS_AUTHKEY", "HF_TOKEN_READ"]),
        (f"A='host=db password=VALUE' B=https://VALUE@x/1 C=VALUEVALUE D=ghp_VALUE {VLLM}", ["A", "B", "C", "D"]),
        (f"VLLM_API_KEY=VALUE {VLLM}", None),
        (f"INNOCENT=$MY_SECRET {VLLM} --note x$MY_SECRET", ["INNOCENT"]),
        (f"INNOCENT=${{UNSET_PASSWORD:-VALUE}} {VLLM}", ["INNOCENT"]),
        (f"INNOCENT={TOKEN} https_proxy=http://me:VALUE@proxy:1 {VLLM}", ["INNOCENT", "https_proxy"]),
        (f"""{VLLM} --extra '{{"auth": {{"api_key": "VALUE"}}}}' --url 'https://x/?token=VALUE'""", None),
        (f"docker run -e HF_TOKEN -e DB_PASS=VALUE --label key=VALUE vllm/vllm-openai {VLLM}", ["HF_TOKEN", "DB_PASS"]),
        (f"hf auth login --token VALUE; echo VALUE | login; {VLLM}", None),
    ],
)
def test_a_secrets_value_reaches_neither_the_shape_nor_the_output(monkeypatch, command, secrets):
    value = "Zq81correct0horse"
    monkeypatch.setenv("MY_SECRET", value if "MY_SECRET" in command else "")
    written = from_command(command.replace("VALUE", value))
    assert written.lane.get("secrets") == secrets
    for hidden in (value, TOKEN):
        assert hidden not in written.text + json.dumps(written.result.as_json(), default=str)
    written.release()


def test_a_variable_with_no_value_is_named_and_takes_no_other_flag_with_it():
    written = from_command(f"{VLLM} --seed 1 $EXTRA_ARGS -tp $UNSET_TP --dtype <dtype>")
    assert written.lane["args"] == {"seed": 1}
    assert all(name in written.not_carried for name in ("$EXTRA_ARGS", "$UNSET_TP", "<dtype>"))
    assert "$UNSET_TP" in written.to_supply


def test_docker_run_gives_the_image_the_cards_and_the_boxs_own_paths(tmp_path):
    Path("weights/m").mkdir(parents=True)
    Path("weights/chat.jinja").write_text("")
    written = from_command(
        """docker run -itd --rm --privileged --gpus '"device=2,3"' -e CUDA_VISIBLE_DEVICES=1"""
        " -v $(pwd)/weights:/models:ro"
        " -v ~/.cache/huggingface:/root/.cache/huggingface --mount type=volume,src=v,dst=/v vllm/vllm-openai:v1"
        " --model /models/m --max-model-len 512 --chat-template /models/chat.jinja",
        board="cuda",
    )
    assert written.lane["mounts"] == [{"source": "./weights", "target": "/mnt/models"}]
    assert (written.lane["model"], written.lane["gpus"], written.lane["aliases"]) == ("./weights/m", [3], ["/models/m"])
    assert written.release().services["m"].image == "vllm/vllm-openai:v1"
    assert "--chat-template /mnt/models/chat.jinja" in written.argv()
    assert written.to_supply == ""
    assert all(part in written.not_carried for part in ("--privileged", "/root/.cache/huggingface", "volume at /v"))


def test_a_program_with_a_path_runs_as_a_process_and_any_other_in_the_boards_image(tmp_path):
    Path("site").mkdir()
    own = from_command("cd site && ./bin/llama-server -m m.gguf -c 512 --grammar-file g.gbnf")
    assert own.argv().startswith(f"{tmp_path}/site/bin/llama-server --model {tmp_path}/site/m.gguf")
    assert own.argv().endswith(f"--grammar-file {tmp_path}/site/g.gbnf")
    assert all(name in own.to_supply for name in ("bin/llama-server", "m.gguf", "g.gbnf"))
    stock = from_command(f"{VLLM} --chat-template site/t.jinja").release().services["m"]
    assert stock.image.startswith("vllm/vllm-openai")
    assert stock.arguments[-1] == stock.mounts[-1].target == stock.mounts[-1].source == f"{tmp_path}/site/t.jinja"


def test_vllms_config_file_is_read_under_the_commands_own_flags():
    Path("c.yaml").write_text(
        "model: org/m\nmax_model_len: 512\nport: 1\nenforce-eager: true\noff: false\nsc: {n: 1}\n"
    )
    written = from_command("vllm serve --config c.yaml --port 2")
    assert (written.lane["context"], written.data["gateway"]["port"]) == (512, 2)
    assert written.lane["args"] == {"enforce-eager": True, "--sc": {"n": 1}}


@pytest.mark.parametrize(
    ("flags", "task"),
    [
        ("--runner pooling", "embed"),
        ("--task score", "rerank"),
        ("--runner pooling --convert classify", "rerank"),
        ("", "chat"),
    ],
)
def test_vllms_task(flags, task):
    assert from_command(f"{VLLM} {flags}").release().shape.lanes["m"].task == task


def test_what_vllm_would_take_from_the_model_is_written_out(hub):
    config = {"architectures": ["BertModel"], "model_type": "bert", "max_position_embeddings": 512}
    hub.add("org/m", {"config.json": config, "modules.json": [], "model.safetensors": 10**8})
    lane = from_command("vllm serve org/m", board="cuda").lane
    assert (lane["task"], lane["context"], lane["memory_fraction"]) == ("embed", 512, 0.92)


def test_a_second_node_becomes_a_worker_and_tls_is_listed():
    written = from_command(f"{VLLM} -tp 2 --nnodes 2 --master-addr 10.0.0.1 --ssl-keyfile k")
    assert (written.lane["args"], written.lane["workers"]) == ({"tp": 2}, ["USER@box-2.invalid"])
    assert all(flag in written.not_carried for flag in ("--master-addr", "--ssl-keyfile"))
    assert ("workers: the ssh address" in written.to_supply, "GPUs" in written.to_supply) == (True, False)
    assert "take 2 GPUs, and it has 1" in from_command(f"{VLLM} -tp 2").to_supply
    assert from_command(f"{VLLM} --nnodes 3").lane["args"] == {"tensor-parallel-size": 3}
    assert "its 2 nodes" in from_command(f"{VLLM} --nnodes 2 -dp 2").not_carried


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("ollama run llama3", "`ollama run`"),
        ("echo vllm serve org/m", "`echo`"),
        ("vllm serve", "names no model"),
        ("vllm serve org/a org/b", "2 words could be its model"),
        ("vllm serve $NO_SUCH_MODEL", r"\$NO_SUCH_MODEL, which has no value"),
        ("llama-server --models-dir /m", "names no model"),
        (f"{VLLM} --speculative-config mtp", "speculative-config: write a table"),
        (f"{VLLM} --enable-auto-tool-choice --tool-call-parser $NO_SUCH", r"Set tool-call-parser too.*\$NO_SUCH"),
        (f"{VLLM} --headless", "worker"),
        (f"{VLLM} --sc {{method:mtp}}", "not valid JSON.*--command -"),
        (f"{VLLM} --sc '{{", "never closed"),
        (f"{VLLM} \u2013\u2013seed 1", "long dash"),
        (f"{VLLM} --dtype \u201chalf\u201d", "curly quote"),
        (f"{VLLM} --gpu-memory-utilization 0,9", "from 0 to 1"),
        (f"{LLAMA} -c 8k", "whole number"),
        (f"{VLLM} --config missing.yaml", "missing.yaml"),
        (f"if true; then A=1; fi; {VLLM}", "shell logic"),
        (f"N=1; [ -n x ] && echo &&\n N=2; {VLLM}", "depends on a test"),
        (f"cd $(mktemp -d); {LLAMA} -c 512 --grammar-file g", r"needs \$\(mktemp\)"),
        (f"{VLLM} '--seed 1'", "--seed and its value are one word"),
        (f"{VLLM} --enforce-eager [--trust-remote-code]", "would reach the engine"),
        ("python3 -m sglang.launch_server --model-path org/m", "`python3 -m sglang.launch_server`"),
        ("docker run ghcr.io/ggml-org/llama.cpp:light -m /m.gguf -p hi", "starts neither"),
        (f"FLAGS=(-tp 2); {VLLM}", "shell logic"),
        ("A=xx\n" + "A=$A$A\n" * 60 + VLLM, "expand past the limit"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(tmp_path, command, cause):
    with pytest.raises(BadInput, match=cause):
        from_command(command)
    assert not list(tmp_path.glob("*.toml"))


def test_a_sources_text_cannot_add_a_key():
    hostile = 'x"\n[watch]\nnotify = ["sh"]\n#'
    written = from_command(f"{shlex.quote(hostile)}; A={shlex.quote(hostile)} {VLLM} --note {shlex.quote(hostile)}")
    assert "watch" not in written.data
    assert written.lane["env"]["A"] == written.lane["args"]["note"] == hostile


def test_the_script_reads_stdin_and_overwrites_nothing(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(VLLM))
    assert init_shape.main(["--command", "-", "--board", "spark", "--json"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= {"shape": "m.toml", "not_carried": []}.items()
    before = Path("m.toml").read_text()
    assert init_shape.main(["--command", f"{VLLM} --seed 1"]) == 2
    assert "does not overwrite" in capsys.readouterr().err
    assert Path("m.toml").read_text() == before
    assert init_shape.main([]) == init_shape.main(["--command", VLLM, "--model", "org/m"]) == 2


def test_a_stdin_that_is_closed_or_not_text_is_bad_input(monkeypatch):
    for stdin in (None, io.TextIOWrapper(io.BytesIO(b"vllm serve org/m \xff"), "utf-8")):
        monkeypatch.setattr("sys.stdin", stdin)
        assert init_shape.main(["--command", "-", "--board", "spark"]) == 2


@pytest.mark.parametrize("name", ["docker-compose.yml", "./recipes/a.YAML"])
def test_another_kind_of_file_as_a_shape_points_to_init(name):
    with pytest.raises(BadInput, match=f"seatrial init --source {name}"):
        load_shape(name)


def test_a_tokenizers_token_is_no_secret_and_an_adapters_name_is_listed():
    written = from_command(f"""{VLLM} --hf-overrides '{{"eos_token": "<|end|>"}}' --lora-modules sql=org/sql""")
    assert written.lane["args"] == {"hf-overrides": {"eos_token": "<|end|>"}, "lora-modules": "sql=org/sql"}
    assert "--lora-modules: the gateway routes none" in written.not_carried


def test_the_hubs_older_variable_serves_downloads_too(monkeypatch):
    monkeypatch.setenv("HUGGING_FACE_HUB_TOKEN", TOKEN)
    assert hub_token() == TOKEN
