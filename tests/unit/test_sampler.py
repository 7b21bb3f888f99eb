import os
import resource
from pathlib import Path

import pytest

from seatrial.base import memory_cap
from seatrial.base.errors import CouldNotRun
from seatrial.box import sampler, sensors
from seatrial.box.page_cache import drop_caches
from seatrial.box.sampler import Sampler
from seatrial.box.sensors import Reading, parse_nvidia_smi, parse_tegrastats
from seatrial.checks import box_checks
from seatrial.spec.board import load_board
from tests.support.servers import wait_until

# These lines have the real format and made-up values.
THOR = (
    "12-25-2026 10:00:00 RAM 36000/125749MB (lfb 12x4MB) SWAP 11/4096MB (cached 9MB) CPU [2%@972,off] cpu@60.4C "
    "tj@63.2C gpu@62.9C VDD_GPU 37500mW/37500mW/37500mW VIN 87400mW/43700mW/87400mW"
)
ORIN = (
    "RAM 9/62841MB GR3D_FREQ 0%@[1300,1300] CV0@-256C CPU@45.5C Tj@47.25C/99C VDD_GPU_SOC 3000mW/2000mW "
    "VDD_CPU_CV 500mW/400mW VIN_SYS_5V0 4000mW/4000mW VDDQ_VDD2_1V8AO 700mW/700mW"
)
NANO = "RAM 2000/3964MB CPU [50%@1224] CPU@55C PMIC@100C AO@61C POM_5V_IN 7500/7000 POM_5V_GPU 3000/2400"


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def install(name, script):
        Path(name).write_text(f"#!/bin/sh\n{script}\n")
        Path(name).chmod(0o755)

    return install


@pytest.mark.parametrize(
    ("line", "reading"),
    [
        (THOR, Reading(63.2, 87.4)),
        (ORIN, Reading(47.25, 7.5)),
        ("GR3D_FREQ @[314,314,314] cv0@-256C VDD_IN 5000/4000", Reading(None, 5)),
        (NANO, Reading(61, 7.5)),
        (
            "RAM 9/31919MB SWAP 1/15959MB IRAM 0/252kB(lfb 252kB) PMIC@100C GPU 300/20 SOC 900/900 SYS5V 1800/1400",
            Reading(None, 3),
        ),
        ("", Reading()),
    ],
)
def test_tegrastats(line, reading):
    assert parse_tegrastats(line) == reading


def test_nvidia_smi():
    assert parse_nvidia_smi("61, 250.5\n70, [N/A]\n") == Reading(70, 250.5)
    assert parse_nvidia_smi("[N/A], [N/A]") == Reading()


def test_limits_are_held_against_the_peak_from_tegrastats(program, monkeypatch):
    monkeypatch.setattr(sampler, "INTERVAL_S", 0.01)
    program("tegrastats", f"while echo '{THOR}'; do sleep 0.01; done")
    with Sampler(load_board("thor")) as watching:
        wait_until(lambda: watching.samples.max_power_w == 87.4)
        assert [box_checks.temperature_limit(watching, limit).verdict for limit in (63, 200)] == ["fail", "pass"]
        assert [box_checks.memory_limit(watching, limit).verdict for limit in (1, 10**9)] == ["pass", "fail"]


def test_without_a_sensor_a_temperature_limit_is_no_pass(monkeypatch, tmp_path):
    monkeypatch.setattr(sensors, "SYS", tmp_path)
    assert box_checks.temperature_limit(Sampler(load_board("cpu")), 100).verdict == "inconclusive"
    Path("thermal/thermal_zone0").mkdir(parents=True)
    Path("thermal/thermal_zone0/temp").write_text("100500\n")
    assert box_checks.temperature_limit(Sampler(load_board("cpu")), 100).verdict == "fail"


def test_a_long_run_keeps_few_points_and_every_extreme():
    watching = Sampler(load_board("cpu"))
    for second in range(10_000):
        watching._add((second, 0 if second == 777 else 50, 99 if second == 4321 else 40, None))
    timeline = watching.samples.timeline
    assert len(timeline) <= 512
    assert (min(point[1] for point in timeline), max(point[2] for point in timeline)) == (0, 99)
    assert (watching.samples.min_available_mib, watching.samples.max_temp_c) == (0, 99)


def test_only_a_new_oom_kill_counts(monkeypatch):
    monkeypatch.setattr(sampler, "VMSTAT", Path("vmstat"))
    Path("vmstat").write_text("oom_kill 3\n")
    watching = Sampler(load_board("cpu"))
    for text, verdict in (("oom_kill 3\n", "pass"), ("oom_kill 4\n", "fail"), ("", "inconclusive")):
        Path("vmstat").write_text(text)
        assert box_checks.no_oom_kill(watching).verdict == verdict


@pytest.mark.parametrize(("status", "note"), [(0, "dropped"), (1, "warning: cannot drop")])
def test_caches_are_dropped_where_sudo_allows(program, monkeypatch, status, note):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    program("sync", "true")
    program("sudo", f'printf %s "$*" > asked; exit {status}')
    assert drop_caches().startswith(note)
    assert Path("asked").read_text() == "-n sysctl -w vm.drop_caches=3"


def test_a_fetch_beside_live_lanes_cannot_take_the_memory():
    before = resource.getrlimit(resource.RLIMIT_DATA)
    too_much = max(memory_cap.psutil.virtual_memory().available * 3 // 4, 2**30)
    with pytest.raises(CouldNotRun, match="beside live lanes"), memory_cap.capped_memory():
        assert os.environ["HF_HUB_DISABLE_XET"] == "1"
        bytes(too_much)  # reserved but never touched, so harmless even if the cap failed
    assert resource.getrlimit(resource.RLIMIT_DATA) == before


def test_the_kernels_pmic_zone_is_no_temperature(monkeypatch):
    for number, (kind, millidegrees) in enumerate([("CPU-therm", 55_000), ("PMIC-Die", 100_000)]):
        Path(f"thermal/thermal_zone{number}").mkdir(parents=True)
        Path(f"thermal/thermal_zone{number}/type").write_text(kind)
        Path(f"thermal/thermal_zone{number}/temp").write_text(str(millidegrees))
    monkeypatch.setattr(sensors, "SYS", Path())
    assert sensors.read_os().temp_c == 55
