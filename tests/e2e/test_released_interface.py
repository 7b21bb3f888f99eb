"""Every flag, file key, route, variable and import of the released Seatrial works as it did."""

import json
import re
import subprocess
import sys

import pytest
import requests

from tests.support.released import ROOT, lost_keys
from tests.support.servers import fake_engine, free_port, serving

# What differs on purpose, by the end of its place in the interface.
CHANGED = (
    ".boot_timeout_s/rules/default: 600 -> 1800",
    "load_bench.py/--concurrency/action: ['_StoreAction', None, [1]] -> ['_StoreAction', None, None]",  # still 1
    # Renamed fields, which moves.py keeps under their old names too.
    "Costs/fields/1: gates_s -> checks_s",
    "Member/fields/3: marks -> deployed_hashes",
    ": kept -> copied_files",
    ": stamps -> file_fingerprints",
)


def changes(before, after, place=""):
    if isinstance(before, dict) and isinstance(after, dict):
        for key, value in before.items():
            yield from changes(value, after.get(key, "nothing"), f"{place}/{key}")
    elif before != after:
        yield f"{place}: {before} -> {after}"


def test_flags_file_keys_fields_and_defaults_are_as_they_were(released):
    program = [sys.executable, "-m", "tests.support.interface", released / "lib"]
    before, after = (
        json.loads(subprocess.check_output(["env", *path, *program], cwd=ROOT))
        for path in ([f"PYTHONPATH={released / 'lib'}"], [])
    )
    assert [sum(name.startswith(kind) for name in before) for kind in ("seatrial ", "scripts/")] == [26, 41]
    found = list(changes(before, after))
    assert [change for change in found if not change.endswith(CHANGED)] == []
    assert all(any(change.endswith(known) for change in found) for known in CHANGED)


def test_every_released_variable_is_still_named_in_the_source(released):
    def variables(root):
        files = [*root.glob("lib/seatrial/**/*.py"), *root.glob("scripts/*.py")]
        return {name for path in files for name in re.findall(r'"([A-Z]+(?:_[A-Z]+)+)"', path.read_text())}

    assert {"SEATRIAL_HOME", "SEATRIAL_API_KEY", "SEATRIAL_TRIAL", "HF_TOKEN"} < variables(released)
    assert variables(released) - variables(ROOT) == set()


def test_the_gateway_answers_each_released_route_as_it_did(released):
    source = (released / "scripts/gateway.py").read_text()
    relayed = re.findall(r'"(/[\w/-]+)"', source.partition("ENDPOINTS = {")[2].partition("}")[0])
    pages = [
        "/health",
        "/v1/models",
        "/v1/models/org/m",
        "/v1/models/no",
        "/capabilities",
        "/metrics?model=chat",
        "/no",
    ]
    body = {"messages": [{"role": "user", "content": "Hi"}], "prompt": "Hi", "input": ["Hi"], "content": "Hi"}
    body |= {"query": "Hi", "documents": ["Hi"]}
    asked = [("GET", path, None) for path in pages]
    asked += [("POST", path, body | {"model": model}) for path in relayed for model in ("chat", "org/m", "dead", "no")]

    def answers(lanes, env):
        argv = [sys.executable, "-m", "seatrial.scripts.gateway", "--lanes", json.dumps(lanes)]
        with serving(*argv, env=env | {"SEATRIAL_API_KEY": "the-key"}) as gateway:
            for method, path, given in asked:
                for headers in ({"Authorization": "Bearer the-key"}, {"X-Api-Key": "the-key"}, {}):
                    yield requests.request(method, gateway.url + path, json=given, headers=headers)

    with fake_engine() as engine:
        lanes = {"chat": {"url": engine.url, "model": "org/m"}, "dead": {"url": f"http://127.0.0.1:{free_port()}"}}
        before, after = list(answers(lanes, {"PYTHONPATH": str(released / "lib")})), list(answers(lanes, {}))
    assert (len(relayed), {old.status_code for old in before}) == (15, {200, 401, 404, 503})
    for old, new in zip(before, after, strict=True):
        assert (new.status_code, "Retry-After" in new.headers) == (old.status_code, "Retry-After" in old.headers), (
            old.url
        )
        if "json" in old.headers.get("Content-Type", ""):
            assert list(lost_keys(old.json(), new.json())) == [], old.url
            assert new.json().get("error", {}).get("code") == old.json().get("error", {}).get("code"), old.url


@pytest.mark.parametrize(
    "program",
    [
        "import seatrial.errors, seatrial.base.errors; assert seatrial.errors is seatrial.base.errors",
        "import seatrial.scripts.run_rollout; seatrial.errors.BadInput, seatrial.shapefile.choose_shape",
        "from seatrial.scripts.run_rollout import Request, choose_shape; from seatrial.scripts.run_ab import Request",
        "from seatrial import box, paths; box.read_box(); paths.home()",
        "from seatrial.evidence import *; Evidence, record_hash",
        "from seatrial.box import budget; assert budget.__name__ == 'seatrial.box.budget'",
    ],
)
def test_old_imports_work_in_a_fresh_interpreter(program):
    subprocess.run([sys.executable, "-c", program], check=True)
