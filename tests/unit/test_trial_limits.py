"""What a trial cannot do to its wave: outlive it, fill its disk, or leak a secret into it."""

import stat
import sys
from pathlib import Path

import psutil
import pytest

from seatrial.scripts.run_wave import run_wave
from tests.support.targets import queue, write_target


@pytest.mark.parametrize("wrapper", ["timeout 600", "setsid", "setsid --fork env -i"])
@pytest.mark.parametrize("then", ["wait; sleep 600", "echo '{\"loss\": 1}'"])
def test_no_child_outlives_its_trial(wrapper, then):
    script = f"{wrapper} /bin/sh -c 'echo $$ >pid; exec sleep 20' & until [ -s pid ]; do sleep 0.01; done; {then}"
    trial = queue("") | {"command": ["sh", "-c", script.replace("{", "{{").replace("}", "}}")]}
    write_target(queue={"q": trial}, purge={"max_runtime": "1s", "max_attempts": 1})
    run_wave()
    pid = int(Path("pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_trials_output_goes_to_no_disk():
    code = "for _ in range(50): print('x' * 10**6); print('y' * 10**6, file=sys.stderr)\nsys.stdout.flush()\n"
    write_target(queue={"q": queue(code + "out(loss=os.fstat(1).st_size + os.fstat(2).st_size)")})
    assert run_wave().best["value"] < 2**20


def test_a_program_that_is_missing_or_killed_is_named():
    queues = {"missing": queue("") | {"command": ["no-such-program"]}, "killed": queue("os.kill(os.getpid(), 9)")}
    write_target(queue=queues, purge={"max_attempts": 1})
    result = run_wave()
    assert "cannot run no-such-program" in result.queues["missing"].problems[0]
    assert "exited -9" in result.queues["killed"].problems[0]


@pytest.mark.parametrize(
    "printed",
    [
        "os.environ['HF_TOKEN']",
        "repr(os.environ['LISTED'])",
        "repr(os.environ['LISTED'].encode())",
        "json.dumps(os.environ['LISTED'])",
        "os.environ['HTTPS_PROXY']",
        "os.environ['HF_TOKEN'] + '.' * 1985",  # the kept end of the output would start inside it
    ],
)
def test_no_secret_reaches_the_output_or_the_database(monkeypatch, capsys, printed):
    monkeypatch.setenv("HF_TOKEN", "hf_inherited0123456789zq7zq7")
    monkeypatch.setenv("LISTED", "a\\b'\"é\nzq7zq7")
    monkeypatch.setenv("HTTPS_PROXY", "http://me:pwzq7zq7@127.0.0.1:9")
    write_target(queue={"q": queue(f"sys.exit({printed})", secrets=["LISTED"])}, purge={"max_attempts": 1})
    result = run_wave()
    assert "exited 1" in result.text()
    stored = [file.read_bytes() for file in (*result.results.parent.glob("wave.sqlite*"), result.transcript)]
    assert not any(b"zq7zq7" in data for data in (*stored, result.text().encode(), capsys.readouterr().err.encode()))


def test_the_database_is_its_owners_alone_even_if_it_was_not():
    write_target(queue={"q": queue("out(loss=1)")})
    database = run_wave().results
    assert stat.S_IMODE(database.stat().st_mode) == 0o600
    database.chmod(0o644)
    assert stat.S_IMODE(run_wave().results.stat().st_mode) == 0o600


def test_a_figure_named_with_half_a_character_is_no_crash():
    trial = queue("print(json.dumps(dict([('loss', 1), (chr(0xD800), float('nan'))])))")
    write_target(queue={"q": trial | {"command": [sys.executable, *trial["command"][1:]]}}, purge={"max_attempts": 1})
    assert "its ? is nan" in run_wave().text()


def test_a_figures_name_is_no_secret(monkeypatch):
    monkeypatch.setenv("METRIC_KEY", "val_loss")
    write_target(queue={"q": queue("out(val_loss=1)", metric="val_loss")})
    assert run_wave().verdict == "pass"
