"""A real sshd on loopback, with keys and a configuration of its own."""

import getpass
import os
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.box import unavailable
from tests.support.servers import free_port, wait_until


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def sshd(folder):
    """Yields its process, with the `destination` and `ssh_args` that reach it."""
    if not (program := shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")):
        unavailable("sshd is not installed")
    with suppress(PermissionError):  # only root's needs it
        Path("/run/sshd").mkdir(exist_ok=True)
    folder.mkdir()
    key, port = folder / "key", free_port()
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {key.with_suffix('.pub').read_text()}")
    settings = {"ListenAddress": f"127.0.0.1:{port}", "HostKey": key, "AuthorizedKeysFile": f"{key}.pub"}
    settings |= {"StrictModes": "no", "PidFile": "none", "PasswordAuthentication": "no", "SetEnv": f"HOME={folder}"}
    (folder / "config").write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
    with subprocess.Popen([program, "-D", "-f", folder / "config", "-E", folder / "log"]) as server:
        server.destination = f"ssh://{getpass.getuser()}@127.0.0.1:{port}"
        server.ssh_args = ["-F", "/dev/null", "-i", str(key), f"-oUserKnownHostsFile={folder / 'known_hosts'}"]
        try:
            wait_until(lambda: _listens(port))
            yield server
        finally:
            server.terminate()
