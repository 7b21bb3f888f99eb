"""What `init` writes, put to real vLLM for the CPU."""

import json
import os
import shlex
import subprocess

from seatrial.engines.vllm_proposals import FAMILIES
from tests.support.importing import from_command

PARSE = """
import json, sys
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = FlexibleArgumentParser()
ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
parsed = [{key: repr(value) for key, value in vars(parser.parse_args(argv)).items()} for argv in json.load(sys.stdin)]
print(json.dumps([parsed, ToolParserManager.list_registered(), ReasoningParserManager.list_registered()]))
"""
SET_BY_SEATRIAL = {"host", "port", "served_model_name", "enable_prompt_tokens_details"}
COMMANDS = [
    "vllm serve org/m --max_model_len 25.6k --gpu-memory-util .85 -tp=1 -O3 --no-enable-prefix-caching --seed -1",
    "vllm serve --trust-remote-code org/m --max-model-len 8K --dtype half --dtype float32 -q fp8 --revision v1",
    """vllm serve --model org/m --max-model-len=512 -cc.cudagraph_mode NONE --limit-mm-per-prompt '{"image": 2}'""",
    """vllm serve org/m --max-model-len 512 --runner pooling --hf-overrides '{"a": null, "b": [1.50, "x y"]}'""",
    "vllm serve org/m --max-model-len 512 --allowed-media-domains a.com b.com --max-num-batched-tokens 4k -ep",
]


def ask_vllm(argvs):
    printed = subprocess.check_output([os.environ["VLLM_PYTHON"], "-c", PARSE], input=json.dumps(argvs), text=True)
    return json.loads(printed.splitlines()[-1])


def test_vllm_reads_an_imported_lane_as_it_reads_the_original_and_has_every_parser():
    ours = [shlex.split(from_command(command, board="cuda").argv())[1:] for command in COMMANDS]
    parsed, tool_parsers, reasoning_parsers = ask_vllm([*(shlex.split(command)[1:] for command in COMMANDS), *ours])
    for original, imported in zip(parsed[: len(ours)], parsed[len(ours) :], strict=True):
        assert {key for key in original if original[key] != imported[key]} <= SET_BY_SEATRIAL
    assert {family.tool_parser for family in FAMILIES} - {None} <= set(tool_parsers)
    assert {family.reasoning_parser for family in FAMILIES} - {None} <= set(reasoning_parsers)


def test_a_rerankers_name_is_enough_to_serve_it(box):
    shape = box.folder / box.run("init", "--model", "cross-encoder/ms-marco-MiniLM-L6-v2", "--board", "cpu")["shape"]
    shape.write_text(f"{shape.read_text()}\n[gateway]\nport = {box.port}\n")
    checks = box.run("rollout", "--shape", shape)["checks"]
    assert "rerank.rerank" in {check["name"] for check in checks}
