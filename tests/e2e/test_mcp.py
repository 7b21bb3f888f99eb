"""`seatrial mcp`, through the SDK's own client on stdio."""

import asyncio
import json
import os
import shlex
import sys
from contextlib import asynccontextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest

from seatrial.base import paths
from tests.e2e.test_fleet import HAS_SEATRIAL, FleetHost, declare
from tests.support.box import unavailable
from tests.support.fake_railway import TOKEN, account
from tests.support.sshd import sshd

TOOLS = ["status", "plan", "fleet_plan", "fleet_status", "evidence", "mission_reconcile"]


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if not find_spec("mcp"):
        unavailable("mcp is not installed")
    with sshd(tmp_path / "sshd") as server:
        yield (made := FleetHost(tmp_path, "a", server, HAS_SEATRIAL))
        made.own("down")


@asynccontextmanager
async def connected(*flags, said=None):
    """Yield a function that calls a tool, and returns its structured result. `said` collects all that came back."""
    from mcp import Client, StdioServerParameters

    argv = ["-m", "seatrial", "mcp", *flags]
    async with Client(StdioServerParameters(command=sys.executable, args=argv, env=dict(os.environ))) as client:

        async def call(tool, is_error=False, **arguments):
            result = await client.call_tool(tool, arguments)
            assert result.is_error == is_error, result
            assert json.loads(result.content[0].text) == result.structured_content
            (said if said is not None else []).append(result.model_dump_json())
            return result.structured_content

        call.client = client
        yield call


def files():
    ours = [path for path in Path().rglob("*") if path.parts[0] != "sshd"]  # which logs each login
    return {path: path.is_file() and path.read_bytes() for path in ours}


def test_without_the_flag_no_tool_changes_anything(host, railway):
    declare([host], railway={"main": account(railway, {"api": {"image": "api:1"}})})

    async def agent():
        async with connected() as call:
            tools = (await call.client.list_tools()).tools
            assert [(tool.name, tool.annotations.read_only_hint) for tool in tools] == [
                (name, name != "mission_reconcile") for name in TOOLS
            ]
            assert (await call("status"))["release"] is None
            assert (await call("plan", shape="./a.toml"))["changes"][0]["service"] == "chat"
            assert "--yes" in (await call("plan", is_error=True, shape="--yes"))["error"]
            assert (await call("fleet_status"))["verdict"] == "fail"
            assert (await call("evidence"))["runs"] == []
            assert "no apply" in (await call("evidence", is_error=True, run="../../secrets"))["error"]
            plan = await call("fleet_plan")
            assert (plan["hosts"]["a"]["action"], plan["services"]["main/api"]["action"]) == ("add", "add")
            refused = await call("mission_reconcile", is_error=True, plan_id=plan["plan_id"], allow_removals=True)
            assert "without --allow-changes" in refused["error"]

    before = files()
    asyncio.run(agent())
    assert (files(), railway.mutations) == (before, [])


def test_an_agent_takes_a_host_from_plan_to_reconciled_and_back(box, host):
    gate = box.folder / "gate"
    waiting = f'while [ ! -e {shlex.quote(str(gate))} ]; do sleep 0.1; done; exec "$@"'
    command = ["sh", "-c", waiting, "sh", *host.fake_lane()["command"]]
    declare([host])

    async def follow(call, run):
        while (progress := await call("evidence", run=run))["state"] == "running":
            pass
        return progress

    async def agent():
        async with connected("--allow-changes") as call:
            assert "is unknown" in (await call("mission_reconcile", is_error=True, plan_id="made-up"))["error"]
            stale = (await call("fleet_plan"))["plan_id"]
            host.serve(command=command)
            refused = await call("mission_reconcile", is_error=True, plan_id=stale, wait_s=50)
            assert ("has changed since that plan" in refused["error"], host.home.exists()) == (True, False)

            assert "has been used" in (await call("mission_reconcile", is_error=True, plan_id=stale))["error"]

            fresh = (await call("fleet_plan"))["plan_id"]
            started = await call("mission_reconcile", plan_id=fresh, wait_s=0)
            assert (started["state"], started["verdict"]) == ("running", None)
            assert started["run"] in (await call("mission_reconcile", is_error=True, plan_id=fresh))["error"]

        async with connected("--allow-changes") as call:  # the run has outlived the server that started it
            assert (await call("evidence", run="last", wait_s=0))["state"] == "running"
            gate.touch()
            ended = await follow(call, started["run"])
            assert (ended["verdict"], ended["result"]["changed"], host.ask()) == ("pass", ["a"], "Paris.")
            assert (await call("fleet_status"))["verdict"] == "pass"
            (listed,) = (await call("evidence", kind="fleet"))["runs"]
            assert (await call("evidence", record=listed["record"]))["record"]["checks"][0]["name"] == "a"
            assert box.run("fleet.follow")["run"] == started["run"]

            declare([])
            plan = await call("fleet_plan")
            refused = await call("mission_reconcile", is_error=True, plan_id=plan["plan_id"])
            assert ("needs allow_removals" in refused["error"], host.ask()) == (True, "Paris.")
            started = await call("mission_reconcile", plan_id=plan["plan_id"], allow_removals=True)
            assert ((await follow(call, started["run"]))["verdict"], host.own("status")["release"]) == ("pass", None)

    asyncio.run(agent())


def test_no_secret_reaches_a_result(host, railway, monkeypatch):
    stored, exported, said = "stored-in-the-file-1234", "exported-under-a-plain-name", []
    paths.home().mkdir()
    (paths.home() / "secrets.env").write_text(f"STORED={stored}\n")
    monkeypatch.setenv("DATABASE", exported)
    services = {"api": {"image": "api:1", "secrets": ["STORED", "DATABASE"]}}
    declare([], railway={"main": account(railway, services)})
    railway.faults["Patch"] = lambda handler, call: handler.answer(
        {"errors": [{"message": f"{stored} {exported} {TOKEN}"}]}
    )

    async def agent():
        async with connected("--allow-changes", said=said) as call:
            started = await call("mission_reconcile", plan_id=(await call("fleet_plan"))["plan_id"], wait_s=50)
            assert started["result"]["checks"][0]["detail"].count("[secret]") == 3
            railway.config("api")["source"] = {"image": f"{exported}:{TOKEN}"}  # which a plan quotes
            assert "image [secret]:[secret] -> api:1" in str(await call("fleet_plan"))
            Path("mission.target.toml").write_text(f'schema = 1\nname = "{exported} {stored:.12}"')
            assert "[secret]" in (await call("fleet_status", is_error=True))["error"]
            await call("plan", is_error=True, shape=str(paths.home() / "secrets.env"))
            await call("evidence", record=(await call("evidence"))["runs"][0]["record"])

    asyncio.run(agent())
    assert [secret for secret in (stored, exported, TOKEN) if secret[:12] in "".join(said)] == []
