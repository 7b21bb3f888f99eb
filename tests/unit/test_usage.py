import runpy
import sys

import pytest

from seatrial.base import paths

SCRIPTS = sorted(path for path in paths.packaged("scripts").glob("*.py") if path.stem != "__init__")


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_each_script_gives_its_usage(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script.name, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(script), run_name="__main__")
    assert f"python scripts/{script.name}" in capsys.readouterr().out
