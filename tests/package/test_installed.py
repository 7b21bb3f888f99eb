"""Seatrial as users install it, in an empty folder."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from seatrial.engines import vllm_six_bit
from tests.support.box import unavailable

CHECKOUT = Path(__file__).parents[2]


def wheel(folder):
    """Built from the source distribution, as a package index would serve it."""
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, CHECKOUT], check=True, capture_output=True)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (CHECKOUT / ".git").exists():
        unavailable("this is not a git checkout")
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize("origin", [wheel, git_url])
def test_the_installed_command_rolls_out_the_cpu_board(origin, real_model, box, tmp_path_factory):
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", 8001)) == 0:
            unavailable("port 8001 is in use: `seatrial down` stops a live demo")
    venv, uv = tmp_path_factory.mktemp("venv"), [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--python", sys.executable, venv], check=True)
    subprocess.run([*uv, "pip", "install", "--python", venv, origin(tmp_path_factory.mktemp("dist"))], check=True)
    box.command, box.folder = [venv / "bin" / "seatrial"], tmp_path_factory.mktemp("empty")

    result = box.run("rollout", "--board", "cpu")
    assert result["verdict"] == "pass"
    assert (json.loads(Path(result["record"]).read_text())["commit"] is None) == (origin is wheel)
    assert not list(box.folder.iterdir())

    render = [venv / "bin" / "python", "-m", "seatrial.scripts.render_compose", "--board", "orin"]
    rendered = subprocess.check_output(render, cwd=box.folder, text=True)
    template = next(line for line in rendered.splitlines() if "source" in line and ".jinja" in line).split('"')[1]
    assert Path(template).is_relative_to(venv)
    assert Path(template).is_file()

    listing = "import json, seatrial.engines.vllm_six_bit as six_bit; print(json.dumps(six_bit.plugin_files()))"
    installed = subprocess.check_output([venv / "bin" / "python", "-c", listing], cwd=box.folder)
    assert json.loads(installed) == vllm_six_bit.plugin_files()  # the kernel is linked from outside the package
