"""Running tool-eval-bench on a served model, and saving its scores."""

import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from seatrial.base import paths, runner
from seatrial.base.console import Elapsed
from seatrial.base.errors import BadInput, CouldNotRun
from seatrial.base.files import utc_now
from seatrial.base.secrets import API_KEY
from seatrial.client.access import key_for
from seatrial.evidence.provenance import Scrubber
from seatrial.evidence.writer import Evidence
from seatrial.probes.accuracy import Suite, keep_newest, load_results, read_database
from seatrial.probes.target import Target

TOOL = "tool-eval-bench"
OURS = ("--base-url", "--model", "--api-key", "--provider")


def require_tool(args: Sequence[str]) -> str:
    for arg in args:
        name = arg.partition("=")[0]
        if len(name) > 2 and any(flag.startswith(name) for flag in OURS):  # the tool takes any prefix of a flag
            raise BadInput(f"{name} is passed to {TOOL} by Seatrial. Use --url, --model and {API_KEY}.")
    load_results(paths.evidence() / "accuracy.json")  # if it is damaged, that is found now and not in an hour
    if not (tool := shutil.which(TOOL, path=os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)]))):
        raise CouldNotRun(f"{TOOL} is not on the PATH. Install it with `pipx install {TOOL}`.")
    return tool


def run_tool(
    target: Target,
    args: Sequence[str],
    filed_under: Mapping[str, Any],
    evidence: Evidence,
    guard: AbstractContextManager[None] | None = None,
) -> list[Suite]:
    """Run the tool inside `guard`, and save its scores unless that raises."""
    # Always with a URL: without one, the tool tries ports and takes the first server that answers.
    argv = [
        require_tool(args),
        *args,
        "--no-live",
        "--base-url",
        f"{target.server.root}/v1",
        "--model",
        target.model.id,
    ]
    (paths.home() / "accuracy").mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{utc_now()[:10]}-", dir=paths.home() / "accuracy"))
    with evidence.step("accuracy", f"of {filed_under['config'] or target.model.id}"), Elapsed(TOOL):
        evidence.add_versions({TOOL: runner.run([argv[0], "--version"]).split()[-1]})
        evidence.note(f"$ {shlex.join([TOOL, *argv[1:]])}\nIts reports go to {folder}.")
        env = {"TOOL_EVAL_API_KEY": key_for(target.server.root)}
        with guard or nullcontext():
            runner.run(argv, env=env, timeout_s=None, progress=True, cwd=folder)
    database = folder / "data" / "benchmarks.sqlite"
    if not (database.exists() and (suites := read_database(database))):
        raise CouldNotRun(f"{TOOL} finished no run with scores. Check its flags.")
    names = {key: filed_under[key] for key in ("board", "model", "config", "config_hash")}
    return save_suites([suite.model_copy(update=names) for suite in suites])


def save_suites(suites: list[Suite]) -> list[Suite]:
    suites = [Suite(**Scrubber().data(suite.model_dump())) for suite in suites]
    keep_newest(paths.evidence() / "accuracy.json", suites)
    return suites
