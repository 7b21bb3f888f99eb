"""Print a systemd unit that runs the watcher, and so brings the live release back after a reboot.

    python scripts/render_unit.py | sudo tee /etc/systemd/system/seatrial.service
    sudo systemctl enable --now seatrial

It names no release, so it stays right through later rollouts. It holds no secret: put those in secrets.env.
"""

import getpass
import json
import os
import sys
from dataclasses import dataclass, field

from seatrial.base import paths
from seatrial.base.cluster import require_box
from seatrial.box.watcher import SMALL_HEAP
from seatrial.cli import command
from seatrial.runtimes.process import INHERITED

UNIT = """\
[Unit]
Description=Seatrial: keep the live release serving
After=network.target docker.service
PartOf=docker.service

[Service]
Type=exec
RemainAfterExit=yes
User={user}
{environment}
ExecStart={command}
Restart=on-failure
RestartSec=2
RestartPreventExitStatus=2 4
# Lanes that are plain processes outlive the unit. `seatrial down` stops them.
KillMode=process

[Install]
WantedBy=multi-user.target docker.service
"""


@dataclass
class Unit(command.Result):
    argv: list[str]  # the command that boots the live release once, and ends
    environment: dict[str, str]
    unit: str
    watch_argv: list[str] = field(default_factory=list)  # the one that the unit runs

    def text(self) -> str:
        return self.unit.rstrip("\n")


def render_unit() -> Unit:
    require_box("`unit`")
    argv = [sys.executable, "-m", "seatrial.scripts.boot_release"]
    watch_argv = [sys.executable, "-m", "seatrial.scripts.watch_box", "--or-boot"]
    environment = {name: os.environ[name] for name in (*INHERITED, "DOCKER_HOST") if name in os.environ}
    environment |= {"SEATRIAL_HOME": str(paths.home()), "SEATRIAL_CACHE": str(paths.cache())}
    environment |= {"SEATRIAL_EVIDENCE": str(paths.evidence())} | SMALL_HEAP
    unit = UNIT.format(
        user=getpass.getuser(),
        environment="\n".join(f"Environment={_quoted(f'{name}={value}')}" for name, value in environment.items()),
        command=" ".join(map(_quoted, watch_argv)),
    )
    return Unit(argv, environment, unit, watch_argv)


def _quoted(text: str) -> str:
    """Quote a word for systemd, which reads C escapes inside double quotes and expands %."""
    return json.dumps(text, ensure_ascii=False).replace("%", "%%")


def main(argv: list[str] | None = None) -> int:
    return command.run(render_unit, command.parser(__doc__).parse_args(argv).json)


if __name__ == "__main__":
    raise SystemExit(main())
