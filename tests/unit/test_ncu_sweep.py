import json
import os
import sys
from functools import partial
from pathlib import Path

import pytest

from seatrial.base.errors import BadInput, CheckFailed, CouldNotRun
from seatrial.gate import CleanWindow
from seatrial.scripts.ncu_sweep import import_profile, main, ncu_sweep
from seatrial.sweep import measure

DATA = Path(__file__).parents[1] / "data"
KERNELS = """
def case(name, result, length, url=None):
    def call():
        print(name, length, file=open("calls", "a"))
        if url and name == "ours":
            from urllib.request import ProxyHandler, build_opener
            body = b'{"model": "fake", "messages": [{"content": "hi"}]}'
            build_opener(ProxyHandler({})).open(f"{url}/v1/chat/completions", body).read()
        return [length, result]
    return call, 1000 * length

def theirs(length, **more): return case("theirs", 1, length, **more)
def ours(length, **more): return case("ours", 1, length, **more)
def wrong(length): return case("wrong", float("nan") if length > 8 else 1, length)
def tiring(length):
    calls = []
    return lambda: calls.append(1) or [length, len(calls) < 6]
def broken(length): return 1 / 0
def absent(length, **more): return lambda: 1 / 0
"""

pytestmark = pytest.mark.usefixtures("small_copy")


def sweep(candidate="ours", more=""):
    Path("my kernels.py").write_text(KERNELS)
    Path("sweep.toml").write_text(
        f'timer = "wall"\nlengths = [8, 16]\nrepeats = 4\ntolerance = 0.0\nreference = "my kernels.py:theirs"\n'
        f'candidate = "my kernels.py:{candidate}"\nothers = {{ extra = "my kernels.py:absent" }}\n{more}'
    )
    return Path("sweep.toml")


def profile(*durations, unit="ns", other=""):
    rows = [f'"{n}","k","{each}","{other}"' for n, each in enumerate(durations)]
    lines = [
        "==PROF== Connected",
        "its own, output",
        '"ID","Kernel Name","gpu__time_duration.sum","x"',
        f'"","","{unit}","%"',
    ]
    Path("p.csv").write_text("\n".join([*lines, *rows, "Test PASSED", "==PROF== Disconnected, at last"]))
    return Path("p.csv")


@pytest.mark.parametrize("name", ["ncu-details.csv", "ncu-raw.csv", "ncu-raw-de.csv"])
def test_real_output_of_both_pages(name):
    (kernel,) = import_profile(DATA / name).kernels
    assert (kernel.name, kernel.launches) == ("addConstDouble(int, double *, double, double *)", 1)
    assert kernel.time_us == pytest.approx(89.73, abs=0.005)


@pytest.mark.parametrize(
    ("durations", "unit", "other", "total"),
    [
        (["1500", "2500"], "nsecond", "", 4),
        (["1,234,567", "1,433"], "ns", "", 1236),
        (["1.234,5"], "usecond", "", 1234.5),
        (["1,234"], "us", "0.5", 1234),
        (["1,234"], "us", "0,5", 1.234),
        (["1.5"], "ms", "", 1500),
        (["2"], "second", "", 2e6),
    ],
)
def test_units_and_locales(durations, unit, other, total):
    assert import_profile(profile(*durations, unit=unit, other=other)).kernels[0].time_us == pytest.approx(total)


@pytest.mark.parametrize(
    ("durations", "unit", "cause"),
    [
        (["1,234"], "us", "two ways"),
        (["1.234"], "us", "two ways"),
        (["12"], "cycle", "with its unit"),
        (["n/a"], "us", "not a kernel's duration"),
    ],
)
def test_a_doubtful_figure_is_refused(durations, unit, cause):
    with pytest.raises(BadInput, match=cause):
        import_profile(profile(*durations, unit=unit))


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("==ERROR== ERR_NVGPUCTRPERM - The user does not have permission", "as root"),
        ("==WARNING== No kernels were profiled.", "is empty"),
        ("", "is empty"),
        ('"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"\n', "is empty"),
        ('"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"\n"0","k","Waves","","1"', "--metrics"),
    ],
)
def test_a_profile_without_timings_comes_with_its_remedy(text, remedy, capsys):
    Path("p.csv").write_text(text)
    assert main(["--import", "p.csv"]) == 2
    assert remedy in capsys.readouterr().err


def test_kernels_take_turns_and_the_record_names_the_timer():
    result = ncu_sweep(sweep())
    timed = [line.split()[0] for line in Path("calls").read_text().splitlines() if line.endswith(" 16")][-10:-2]
    assert timed == ["theirs", "ours", "ours", "theirs"] * 2
    assert json.loads(result.record.read_text())["timings"]["timer"] == "wall"
    assert list(result.timings.skipped) == ["extra"]
    assert result.checks[-1].name == "results" and result.checks[-1].verdict == "pass"


def test_a_wrong_a_broken_and_an_interpreted_kernel(monkeypatch):
    assert "candidate's result at L=16" in (result := ncu_sweep(sweep("wrong"))).text()
    assert result.exit_code == 1
    assert ncu_sweep(sweep("tiring")).exit_code == 1
    with pytest.raises(CheckFailed, match="ZeroDivisionError"):
        ncu_sweep(sweep("broken"))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(CouldNotRun, match="interpreter's time"):
        ncu_sweep(sweep())


def test_a_sweep_beside_a_working_server_does_not_count(engine, monkeypatch):
    monkeypatch.setattr(measure, "CleanWindow", partial(CleanWindow, poll_s=0.01, confirm=1))
    monkeypatch.setattr(measure, "TRIES", 1)
    assert ncu_sweep(sweep(), url=engine.url).timings.clean is True
    disturbed = ncu_sweep(sweep(more=f'params = {{ url = "{engine.url}" }}'), url=engine.url)
    assert (disturbed.timings.clean, disturbed.exit_code) == (False, 3)


SCRIPTED_NCU = """
import json, os, sys
flags = dict(each.split("=", 1) for each in sys.argv if "=" in each)
assert (os.environ["LC_ALL"], flags["--print-units"], flags["--clock-control"]) == ("C", "base", "none")
calls = [(8, "reference", [3000]), (8, "candidate", [1000, 500])] * 3
launches = [each for _, name, times in calls for each in [("at::spin_kernel(long)", 9), *((name, t) for t in times)]]
rows = [f"{n},{name},{time}" for n, (name, time) in enumerate(launches)]
text = os.environ.get("FAULT") or "\\n".join(["ID,Kernel Name,gpu__time_duration.sum", ",,ns", *rows])
open(flags["--log-file"], "w").write(text)
cells = [{"L": 8, "kernel": name, "bytes": 3000, "error": 0} for name in ("reference", "candidate")]
found = {"copy_gb_s": 4, "skipped": {}, "versions": {"device": "scripted"}, "cells": cells}
json.dump(found | {"samples": [[length, name, None] for length, name, _ in calls]}, open(flags["--out"], "w"))
"""


def test_under_ncu_a_call_is_the_sum_of_its_launches(tmp_path, monkeypatch):
    (tmp_path / "ncu").write_text(f"#!{sys.executable}{SCRIPTED_NCU}")
    (tmp_path / "ncu").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    cell = ncu_sweep(sweep(), "ncu").timings.by_length("candidate")[8]
    assert (cell.median_us, cell.ratio, cell.gb_s, cell.of_copy) == (1.5, 2, 2, 0.5)
    monkeypatch.setenv("FAULT", "==ERROR== ERR_NVGPUCTRPERM")
    with pytest.raises(CouldNotRun, match="SYS_ADMIN"):
        ncu_sweep(sweep(), "ncu")
