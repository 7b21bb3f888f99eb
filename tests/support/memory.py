"""A box whose services exist only in memory, and whose commands run in the test's own process."""

import io
import itertools
import json
import threading
from contextlib import contextmanager, redirect_stdout
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch

from seatrial.__main__ import main
from seatrial.base.files import utc_now
from seatrial.base.secrets import secret
from seatrial.runtimes import RUNTIMES, process
from seatrial.runtimes.observed import Observed
from tests.support.box import ScratchBox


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

    def observe(self, name=None):
        return {key: seen for key, seen in self.services.items() if name in (None, key)}

    def start(self, release, service):
        env = service.env | {name: secret(name) for name in service.secrets}
        script = self.scripts[service.name] = json.loads(env.get("FAKE", "{}"))
        self.log[service.name] = self._boot_error(script, env) or ""
        is_up = not self.log[service.name]
        self.services[service.name] = Observed(
            *(service.name, "process", service.hash, is_up, is_up, utc_now()),
            exit_code=None if is_up else 1,
            pid=next(self._pids),
            argv=service.argv,
            ports=[service.port],
            env=env,
        )
        self.after_start(service.name)

    def stop(self, name):
        self.services.pop(name, None)

    def logs(self, name, lines):
        return self.log.get(name, "")

    def _boot_error(self, script, env):
        if script.get("die_once") and not Path(script["die_once"]).exists():
            Path(script["die_once"]).touch()
            return "RuntimeError: a first boot that fails"
        if script.get("die_if") and Path(script["die_if"]).exists():
            return "RuntimeError: the GPU has fallen off the bus"
        if any(env.get(name) != value for name, value in script.get("needs", {}).items()):
            return "RuntimeError: 401 Unauthorized"
        return script.get("die_in_boot")


class Front(BaseHTTPRequestHandler):
    """Answers on the gateway's port, for the lanes that the runtime holds."""

    def do_GET(self):
        runtime = self.server.runtime
        lanes = {name: seen for name, seen in runtime.services.items() if name != "gateway" and seen.healthy}
        contexts = {name: int(seen.argv[seen.argv.index("--ctx-size") + 1]) for name, seen in lanes.items()}
        models = [{"id": name, "max_model_len": runtime.scripts[name].get("context", contexts[name])} for name in lanes]
        self._send(self.path == "/v1/models", {"data": models})

    def do_POST(self):
        runtime, lane = self.server.runtime, json.loads(self.rfile.read(int(self.headers["Content-Length"])))["model"]
        message = {"content": runtime.scripts[lane].get("answer", "Paris.")}
        is_up = lane in runtime.services and runtime.services[lane].healthy
        self._send(is_up, {"choices": [{"message": message, "finish_reason": "stop"}]})

    def _send(self, is_found, body):
        self.send_response(200 if is_found and "gateway" in self.server.runtime.services else 404)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class MemoryBox(ScratchBox):
    def __init__(self, folder, port, services):
        super().__init__(folder)
        self.port, self.url, self.services = port, f"http://127.0.0.1:{port}", services

    def text(self, *argv, code=0):
        # Only the JSON goes to this stdout: the command diverts all else while it works.
        with patch("sys.argv", ["seatrial", *map(str, argv)]), redirect_stdout(io.StringIO()) as stdout:
            try:
                main()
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
    with ThreadingHTTPServer(("127.0.0.1", 0), Front) as server:
        runtime = server.runtime = MemoryRuntime()
        # The front holds the gateway's port all along, so the runtime asks for none of its own there.
        runtime.listen_address = lambda service: None if service.port == server.server_port else "127.0.0.1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with patch.dict(RUNTIMES, process=runtime), patch("seatrial.box.budget_inputs.resident_gib", return_value=0):
            yield MemoryBox(folder, server.server_port, runtime)
        server.shutdown()
