"""One reading of a box's temperature and power, from tegrastats, nvidia-smi or the OS."""

import re
import shutil
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from seatrial.base import runner
from seatrial.spec.board import Board

SYS = Path("/sys/class")
TOTAL_RAILS = ("VIN", "VDD_IN", "POM_5V_IN")  # the Thor's, the Orin Nano's and the Nano's. The AGX Orin has none
PMIC = "PMIC"  # this sensor always reads 100 C
NO_SENSOR_C = -200  # -256 marks a sensor that is off


@dataclass(frozen=True)
class Reading:
    temp_c: float | None = None  # the hottest sensor
    power_w: float | None = None


def best_source(board: Board) -> str:
    found = (name for name in ("tegrastats", "nvidia-smi") if board.gpu_access != "none" and shutil.which(name))
    return next(found, "os")


def read(source: str, tegrastats: Reading) -> Reading:
    """Read the source, and the kernel for what that lacks. `tegrastats` is its last line, since it never ends."""
    gpu = read_nvidia_smi() if source == "nvidia-smi" else tegrastats
    host = read_os() if None in (gpu.temp_c, gpu.power_w) else gpu
    # A discrete GPU's temperature is not the host's, so the host's cannot stand in for it.
    temp_c = gpu.temp_c if gpu.temp_c is not None or source == "nvidia-smi" else host.temp_c
    return Reading(temp_c, host.power_w if gpu.power_w is None else gpu.power_w)


def read_once(board: Board) -> Reading:
    if (source := best_source(board)) != "tegrastats":
        return read(source, Reading())
    with closing(runner.lines(["tegrastats", "--interval", "100"])) as lines:
        return read(source, parse_tegrastats(next(lines, "")))


def parse_tegrastats(line: str) -> Reading:
    """Parse one line. Any field may be missing, and of several values the first is the current one."""
    sensors = re.findall(r"(\w+)@(-?\d+(?:\.\d+)?)C", line, re.IGNORECASE)
    temps = [float(value) for name, value in sensors if not name.upper().startswith(PMIC)]
    # Older releases print milliwatts as NOW/AVERAGE. Memory looks the same, but ends in its unit.
    rails = {name: int(mw) for name, mw in re.findall(r"\b([A-Z]\w*) (\d+)(?:mW|/\d+(?:mW)?\b)", line)}
    totals = [rails[name] for name in TOTAL_RAILS if name in rails]
    # The memory's rail is part of the 5 V one.
    parts = [mw for name, mw in rails.items() if not name.startswith("VDDQ")]
    return Reading(_hottest(temps), (totals[0] if totals else sum(parts)) / 1000 if rails else None)


def parse_nvidia_smi(report: str) -> Reading:
    rows = [line.split(",") for line in report.splitlines() if "," in line]
    watts = _numbers([row[1] for row in rows])
    return Reading(_hottest(_numbers([row[0] for row in rows])), sum(watts) if watts else None)


def read_nvidia_smi() -> Reading:
    query = ["nvidia-smi", "--query-gpu=temperature.gpu,power.draw", "--format=csv,noheader,nounits"]
    return parse_nvidia_smi(runner.attempt(query, timeout_s=5) or "")


def read_os() -> Reading:
    millidegrees = _read_all("thermal/thermal_zone*/temp") or _read_all("hwmon/hwmon*/temp*_input")
    microwatts = _read_all("hwmon/hwmon*/power1_input")
    return Reading(_hottest([value / 1000 for value in millidegrees]), sum(microwatts) / 1e6 if microwatts else None)


def _read_all(pattern: str) -> list[float]:
    texts = []
    for path in SYS.glob(pattern):
        with suppress(OSError, TypeError):  # a zone that is powered off
            kind = path.with_name("type")
            if not (kind.exists() and kind.read_text().upper().startswith(PMIC)):
                texts.append(path.read_text())
    return _numbers(texts)


def _numbers(texts: list[str]) -> list[float]:
    return [float(text) for text in texts if re.fullmatch(r"-?\d+(\.\d+)?", text.strip())]


def _hottest(temps: list[float]) -> float | None:
    return max((temp for temp in temps if temp > NO_SENSOR_C), default=None)
