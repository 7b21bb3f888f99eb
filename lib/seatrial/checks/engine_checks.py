"""Asking a lane's engine about its flags, its files, its plug-ins and the GPU, without starting a server."""

import json
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from seatrial.base import paths
from seatrial.base.console import Elapsed, plain
from seatrial.base.errors import CheckFailed, CouldNotRun, NotJudged
from seatrial.base.files import GIB, content_hash, write_json
from seatrial.base.verdict import Finding
from seatrial.box.preflight import files_in_image
from seatrial.engines import ENGINES
from seatrial.engines.common import diagnose, known_image
from seatrial.engines.flag_list import flag_problem, read_flag_list
from seatrial.runtimes import RUNTIMES
from seatrial.runtimes.common import write_plugin_files
from seatrial.spec.release import Release, Service
from seatrial.vllm_plugin import CAN_SERVE, CANNOT_SERVE, PROBE_VARIABLE

TIMEOUT_S = 180  # importing vLLM from a cold disk is slow
DOCKER_FAILED = (125, 126, 127)
GPU_IS_BUSY = re.compile(r"out of memory|busy or unavailable|OutOfMemory")  # live lanes hold it
CUDA_FAILED = re.compile(r"(?i)cuda error|failed to initialize cuda|nvidia driver|no cuda gpus|cuda initiali[sz]ation")


class NotFetched(NotJudged):
    """The lane's program is not on the box yet."""


class BadVariable(CheckFailed):
    """The engine would not even print its help, because of a variable of the lane's."""


def flags(release: Release, name: str, *, parse: bool = True) -> Finding | None:
    """Check the lane's flags against the engine's own list, and with `parse` against its parser too."""
    lane, service = release.shape.lanes[name], release.services[name]
    if lane.command and not lane.args:
        raise NotJudged("a lane's own `command` is asked only if the lane has `args`")
    try:
        if problems := _flag_problems(release, name, _flag_list(release, name)):
            problems = _flag_problems(release, name, _flag_list(release, name, is_fresh=True))  # it may be out of date
    except BadVariable as error:
        return Finding("fail", f"{error!s:.300}\nFix the variable in lanes.{name}.env.")
    if problems:
        return Finding("fail", " ".join(problems))
    if parse and (complaint := _parser_complaint(release, name)):
        return Finding("fail", f"{complaint:.300}\nFix the flag in lanes.{name}.args.")
    return Finding("pass", f"{service.image or Path(service.command[0]).name} knows its flags")


def image_files(release: Release, name: str) -> Finding | None:
    """Check the files that flags name outside the lane's mounts. Only its image can have those."""
    files = files_in_image(release, name)
    for key, path in files:
        test = _ask(release, name, ["sh", "-c", 'test -e "$0"', path], needs_gib=0)
        if test.returncode == 1:
            mount = f'mounts = [{{ source = "{path}", target = "{Path("/files", Path(path).name)}" }}]'
            problem = f"lanes.{name}.args.{key}: {path} does not exist in the container"
            return Finding("fail", f"{problem}. Fix the path. For a file of the box, add {mount} and name that target.")
        if test.returncode:
            raise NotJudged(f"its image has no shell to look for {path} with")
    return Finding("pass", f"its image has {', '.join(path for _, path in files)}") if files else None


def gpu(release: Release, name: str) -> Finding | None:
    """Start the lane's image once with the GPU, and have its engine use it."""
    service, engine = release.services[name], ENGINES[release.shape.lanes[name].engine]
    if service.image is None or service.gpu_access == "none":
        return None
    own_choice = {key: value for key, value in service.env.items() if key != "CUDA_VISIBLE_DEVICES"}
    probe = engine.gpu_probe(service.command)
    done = _ask(release, name, probe, service.model_copy(update={"env": own_choice}))
    if device := re.search(r"CUDA0: (.*)", done.stdout):
        return Finding("pass", f"{service.image} runs on {device[1].strip():.100}")
    cause = diagnose(done.stdout, [])[0]
    lacks_program = done.returncode in DOCKER_FAILED and re.search(r"exec:? ", done.stdout)
    if lacks_program and probe[0] == service.command[0]:
        return Finding("fail", f"{service.image} cannot run {probe[0]}: {cause:.300}\nSet lanes.{name}.command.")
    if GPU_IS_BUSY.search(done.stdout):
        raise NotJudged("its image starts, and the GPU has no room for more while the live lanes run")
    needs = RUNTIMES[release.runtime].image_needs(service, known_image(service.image, engine.KNOWN_IMAGES))
    found_none = done.returncode == 0 and "Available devices" in done.stdout and needs and needs.cuda_major
    if (done.returncode in DOCKER_FAILED and not lacks_program) or CUDA_FAILED.search(done.stdout) or found_none:
        cause = _line_with(CUDA_FAILED, done.stdout) or cause
        fix = f"Check `nvidia-smi`, and that lanes.{name}.image is built for this board and its driver."
        return Finding("fail", f"{service.image} cannot use the GPU: {cause:.400}\n{fix}")
    raise NotJudged("its image starts with the GPU, and its engine does not say whether it can use it")


def plugin(release: Release, name: str) -> Finding:
    """Have the lane's own engine find and load the plug-in of the 6-bit cache."""
    service = release.services[name]
    try:
        write_plugin_files(release)  # `doctor` stores no release
    except (OSError, CouldNotRun) as error:
        raise NotJudged(f"the plug-in could not be written: {error}") from None
    probed = service.model_copy(update={"env": service.env | {PROBE_VARIABLE: "1"}})
    done = _ask(release, name, [*service.command, "--help=all"], probed)
    if line := _line_with(f"{CAN_SERVE} by", done.stdout):
        return Finding("pass", f"{line.partition(f'{CAN_SERVE} by ')[2]:.100} loads the 6-bit cache")
    if line := _line_with(f"{CANNOT_SERVE}: ", done.stdout):
        return Finding(
            "fail", f"{line[line.index(CANNOT_SERVE) :]:.400}\nUse vLLM 0.29 to 0.32, or remove lanes.{name}.kv_cache."
        )
    if done.returncode and (line := _line_with("^ModuleNotFoundError", done.stdout)):
        fix = f"The plug-in sets PYTHONPATH. If the image has one of its own, repeat it in lanes.{name}.env."
        return Finding("fail", f"its engine does not start: {line:.300}\n{fix}")
    if done.returncode:
        raise NotJudged(f"its engine did not get as far as its plug-ins: {diagnose(done.stdout, [])[0]:.300}")
    return Finding("fail", f"the engine did not load the plug-in. Check that lanes.{name}.command keeps PYTHONPATH.")


def _flag_problems(release: Release, name: str, listed: dict[str, str]) -> list[str]:
    lane = release.shape.lanes[name]
    engine, has_plugins = ENGINES[lane.engine], any(key.endswith("plugin") for key in lane.args)
    problems = [
        f"lanes.{name}.args.{key}: {problem}"
        for key, value in lane.args.items()
        if (
            problem := flag_problem(
                engine.render_args({key: value}), listed, engine.COMMAND_LINE, has_plugins=has_plugins
            )
        )
    ]
    ours = set(release.services[name].arguments) - set(engine.render_args(lane.args))
    lacking = sorted(word for word in ours if word.startswith("--") and word.replace("_", "-") not in listed)
    return problems + [f"The engine lacks {flag}, which Seatrial sets. Use a newer one." for flag in lacking]


def _flag_list(release: Release, name: str, *, is_fresh: bool = False) -> dict[str, str]:
    """Return the engine's flags. The list is stored, since vLLM takes many seconds to print it."""
    service, rules = release.services[name], ENGINES[release.shape.lanes[name].engine].COMMAND_LINE
    stored = _stored_answer(release, service, service.command)
    with suppress(OSError, ValueError):
        if not is_fresh:
            return dict(json.loads(stored.read_text()))
    for help_flag in dict.fromkeys([rules.help_flag, "--help"]):
        printed = _ask(release, name, [*service.command, help_flag]).stdout
        if rules.variable_error and (complaint := _line_with(rules.variable_error, printed)):
            raise BadVariable(complaint)
        if rules.always_listed in (listed := read_flag_list(printed)):
            with suppress(OSError):
                write_json(stored, listed)
            return listed
    raise NotJudged("its engine does not list its flags")


def _parser_complaint(release: Release, name: str) -> str | None:
    """Have the engine parse the lane's whole argv, and exit. Return its complaint, if it makes one."""
    service, rules = release.services[name], ENGINES[release.shape.lanes[name].engine].COMMAND_LINE
    skipped = {
        at + step
        for at, word in enumerate(service.argv)
        if word.replace("_", "-") in rules.acts_while_parsing
        for step in (0, 1)
    }
    argv = [*(word for at, word in enumerate(service.argv) if at not in skipped), rules.help_flag]
    if (taken := _stored_answer(release, service, argv)).exists():
        return None
    done = _ask(release, name, argv)
    if done.returncode == 0:
        with suppress(OSError):
            write_json(taken, {})
        return None
    if complaint := _line_with(rules.parse_error, done.stdout):
        return complaint
    raise NotJudged(f"its engine lists its flags, and then did not parse them: {diagnose(done.stdout, [])[0]:.300}")


def _line_with(pattern: str | re.Pattern[str], output: str) -> str | None:
    return next((line for line in plain(output).splitlines() if re.search(pattern, line)), None)


def _stored_answer(release: Release, service: Service, argv: list[str]) -> Path:
    question = [_program_id(release, service), argv, service.env, [mount.source for mount in service.mounts]]
    return paths.cache() / "flags" / f"{content_hash(question)}.json"


def _program_id(release: Release, service: Service) -> str:
    if (found := RUNTIMES[release.runtime].program_id(service)) is None:
        raise NotFetched(f"{service.image or service.command[0]} is not on the box yet")
    return found


def _ask(
    release: Release, name: str, argv: list[str], service: Service | None = None, needs_gib: float | None = None
) -> subprocess.CompletedProcess[str]:
    service = service or release.services[name]
    _program_id(release, service)
    needs_gib = ENGINES[release.shape.lanes[name].engine].COMMAND_LINE.needs_gib if needs_gib is None else needs_gib
    if psutil.virtual_memory().available < needs_gib * GIB:
        raise NotJudged(f"asking its engine takes {needs_gib:g} GiB, and less is available")
    try:
        with Elapsed(f"asking {name}'s engine"):
            return RUNTIMES[release.runtime].run_once(service, argv, TIMEOUT_S)
    except CouldNotRun as error:
        raise NotJudged(str(error).rstrip(".")) from None
