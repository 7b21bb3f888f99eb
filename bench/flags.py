"""Whether real vLLM takes the built-in shapes' flags. VLLM_PYTHON names the Python of a vLLM installation."""

import json
import os
import subprocess

from bench.overlay import SETTINGS
from seatrial.base import paths
from seatrial.base.verdict import Check, passes_if
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import known_shapes, load_shape

PARSER = """
import json, sys, vllm
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

def refuse(self, message):
    raise ValueError(message)

FlexibleArgumentParser.error = refuse
parser, serve, refusals = FlexibleArgumentParser(), ServeSubcommand(), {}
serve.subparser_init(parser.add_subparsers(dest="subparser"))
for name, argv in json.load(sys.stdin).items():
    try:
        serve.validate(parser.parse_args(["serve", *argv]))
    except (ValueError, TypeError) as error:
        refusals[name] = str(error)[:300]
print(json.dumps([vllm.__version__, refusals]))
"""


def flags_in_vllms_own_parser():
    """The argv of each vLLM lane of each built-in shape and arm goes through the parser and the validation of
    `vllm serve`, and so does one misspelt flag. That shows that the flags exist, and not that a board can run them."""
    lanes = {}
    for name in known_shapes(paths.packaged("shapes")):
        for arm in ("", *load_shape(name).shape.arms):
            release = render_release(
                load_shape(name, arm, paths.packaged("shapes").parent), "process", own_copies=False
            )
            ours = [lane for lane in release.lanes if release.shape.lanes[lane].engine == "vllm"]
            lanes |= {f"{name} {arm} {lane}": release.services[lane].arguments for lane in ours}
    given = json.dumps(lanes | {"misspelt": ["model", "--max-num-sequins", "2"]})
    argv, env = [os.environ["VLLM_PYTHON"], "-c", PARSER], os.environ | SETTINGS
    version, refusals = json.loads(subprocess.check_output(argv, input=given, env=env, text=True).splitlines()[-1])
    is_refused, said = "misspelt" in refusals, refusals.pop("misspelt", "it was taken")
    yield Check("misspelt", passes_if(is_refused), said, {"label": "A misspelt flag"})
    detail = f"vLLM {version} takes {len(lanes) - len(refusals)} of {len(lanes)} lanes"
    yield Check(
        "flags",
        passes_if(not refusals),
        "; ".join([detail, *map(": ".join, refusals.items())]),
        {"label": "Built-in lanes"},
    )


BENCHMARKS = [flags_in_vllms_own_parser]
