"""A box whose services exist only in memory, and whose commands run in the test's own process."""

import io
import itertools
import json
import sys
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from unittest.mock import patch

from invoke import Collection

from seatrial import tasks
from seatrial.__main__ import Seatrial
from seatrial.base.files import utc_now
from seatrial.base.secrets import secret
from seatrial.client.access import read_routes
from seatrial.gateway.endpoints import ACTIVITY
from seatrial.gateway.keys import key_hash
from seatrial.gateway.routes import Routes
from seatrial.runtimes import RUNTIMES, process
from seatrial.runtimes.observed import Observed, newest_of_each
from seatrial.spec.release import instance_name
from tests.support.box import ScratchBox
from tests.support.threaded_http import QuietHandler, serving_in_thread


class Killed(BaseException):
    """The driver was killed: the test patches the restore out, and so leaves the journal as a kill would."""


class MemoryRuntime:
    """Renders as the process runtime does. A lane follows the same script as fake_engine.py, for the faults here."""

    def __init__(self):
        self.services, self.scripts, self.log = {}, {}, {}
        self.after_start = lambda name: None
        self._pids = itertools.count(2**23)  # above any real one

    def __getattr__(self, name):
        return getattr(process, name)

    def instances(self, name=None):
        return [seen for seen in self.services.values() if name in (None, seen.name)]

    def observe(self, name=None):
        return newest_of_each(self.instances(name))

    def start(self, release, service):
        env = service.env | {name: secret(name) for name in service.secrets}
        script = self.scripts[service.instance] = json.loads(env.get("FAKE", "{}"))
        self.log[service.instance] = self._boot_error(script, env) or ""
        is_up = not self.log[service.instance]
        self.services[service.instance] = Observed(
            *(service.name, "process", service.hash, is_up, is_up, utc_now()),
            exit_code=None if is_up else 1,
            pid=next(self._pids),
            argv=service.argv,
            ports=[service.port],
            env=env,
            slot=service.slot,
        )
        self.after_start(service.name)

    def stop(self, name, slot=None):
        for seen in self.instances(name):
            if slot in (None, seen.slot):
                del self.services[seen.instance]

    def logs(self, name, lines, slot=None):
        return self.log.get(instance_name(name, slot or 0), "")

    def _boot_error(self, script, env):
        if script.get("die_once") and not Path(script["die_once"]).exists():
            Path(script["die_once"]).touch()
            return "RuntimeError: a first boot that fails"
        if script.get("die_if") and Path(script["die_if"]).exists():
            return "RuntimeError: the GPU has fallen off the bus"
        if any(env.get(name) != value for name, value in script.get("needs", {}).items()):
            return "RuntimeError: 401 Unauthorized"
        return script.get("die_in_boot")


class Front(QuietHandler):
    """Answers on the gateway's port, for the instances that the routes file names. It holds no request."""

    def do_GET(self):
        if self.path == ACTIVITY:
            return self._send(True, {"started": 0, "active": [], "admitted": {}, "answered": {}, "probed": {}})
        scripts, models = self.server.runtime.scripts, []
        for name, seen in self._reachable().items():
            context = int(seen.argv[seen.argv.index("--ctx-size") + 1])
            models.append({"id": name, "max_model_len": scripts[seen.instance].get("context", context)})
        return self._send(self.path == "/v1/models", {"data": models})

    def do_POST(self):
        if self.path == ACTIVITY:
            return self.do_GET()
        seen = self._reachable().get(json.loads(self.body())["model"])
        message = {"content": seen and self.server.runtime.scripts[seen.instance].get("answer", "Paris.")}
        return self._send(seen, {"choices": [{"message": message, "finish_reason": "stop"}]})

    def _reachable(self):
        routes, services = read_routes() or Routes(), self.server.runtime.services
        is_probe = key_hash(self.headers.get("Authorization", "").removeprefix("Bearer ")) == routes.token_hash
        lanes = (routes.candidates if is_probe else routes.users).lanes
        found = {name: services.get(lane.instance) for name, lane in lanes.items()}
        return {name: seen for name, seen in found.items() if seen and seen.healthy}

    def _send(self, is_found, body):
        self.reply(200 if is_found and "gateway" in self.server.runtime.services else 404, json.dumps(body).encode())


def tasks_for(command):
    """Return only the command's task or its group, since Invoke copies every task's flags for each command line."""
    name = command.partition(".")[0]
    only, found = Collection(), tasks.namespace.collections.get(name) or tasks.namespace.tasks.get(name)
    if found is None:
        return tasks.namespace
    (only.add_collection if isinstance(found, Collection) else only.add_task)(found, name)
    return only


class MemoryBox(ScratchBox):
    def __init__(self, folder, port, services):
        super().__init__(folder)
        self.port, self.url, self.services = port, f"http://127.0.0.1:{port}", services

    def text(self, *argv, code=0):
        # Only the JSON goes to this stdout: the command diverts all else while it works.
        with patch("sys.argv", ["seatrial", *map(str, argv)]), redirect_stdout(io.StringIO()) as stdout:
            try:
                Seatrial(namespace=tasks_for(argv[0]), binary="seatrial").run(sys.argv)
                exited = 0
            except SystemExit as error:
                exited = error.code
        assert exited == code, stdout.getvalue()
        return stdout.getvalue()

    def killed_in_boot(self, shape):
        """Leave the box as a rollout that is killed just after it starts a lane does."""

        def kill(name):
            raise Killed

        with (
            patch.object(self.services, "after_start", kill),
            patch("seatrial.rollout.session.restore_and_finish", side_effect=Killed),
            patch("seatrial.evidence.writer.Evidence.__exit__", return_value=None),
        ):
            try:
                self.text("rollout", "--shape", shape)
            except Killed:
                return
        raise AssertionError("the rollout started no lane")


@contextmanager
def memory_box(folder):
    with serving_in_thread(Front) as server:
        runtime = server.runtime = MemoryRuntime()
        # The front holds the gateway's port all along, so the runtime asks for none of its own there.
        runtime.listen_address = lambda service: None if service.port == server.server_port else "127.0.0.1"
        with patch.dict(RUNTIMES, process=runtime), patch("seatrial.box.budget_inputs.resident_gib", return_value=0):
            yield MemoryBox(folder, server.server_port, runtime)
