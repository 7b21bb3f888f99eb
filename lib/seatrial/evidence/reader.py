"""Reading evidence back: only records that agree with themselves and with their transcripts."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from seatrial.base.errors import BadInput
from seatrial.base.files import read_text
from seatrial.base.verdict import Check, overall
from seatrial.base.waivers import Waiver
from seatrial.evidence.record import RECORD_VERSION, record_hash

MAX_RECORD_MIB = 64
DATED = "[0-9][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9]-*"
HEAD_CHARS = 2048
ORDER_TIME = re.compile(r'"(?:started|sorts_as)": "([\d:.T-]+)Z"')
READ_KEYS = ("kind", "shape", "arm", "shape_hash", "board", "started", "steps", "checks", "waivers")


def read_records(folder: Path) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Return the valid records by their path in the folder, and a line for each of the others."""
    records, problems = {}, []
    files = [file for suffix in ("json", "txt") for file in folder.rglob(f"{DATED}.{suffix}")]
    for path in sorted({file.with_suffix(".json") for file in files}):
        name = str(path.relative_to(folder))
        if not path.exists() and path.with_suffix(".txt").stat().st_size == 0:  # a run that met a full disk
            continue
        try:
            record = json.loads(read_text(path, MAX_RECORD_MIB))
            problem = _problem(record, path.with_suffix(".txt").read_bytes())
        except BadInput as error:
            problem = str(error).removeprefix(f"{path}: ").rstrip(".")
        except OSError:
            problem = "its transcript is missing"
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            problem = f"it is not a record ({type(error).__name__}: {error})"
        if problem:
            problems.append(f"{name}: {problem}.")
        else:
            records[name] = record
    return records, problems


def order_of(record: Mapping[str, Any]) -> str:
    """Return the key that sorts records in the order in which they were made, even if the clock was set back."""
    return str(record.get("sorts_as") or record["started"])


def time_after_all(folder: Path, started: str) -> str | None:
    """Return a time just after the folder's newest record, or None if `started` is one. Only their heads are read."""
    newest = ""
    for path in folder.rglob(f"{DATED}.json"):
        with suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
            newest = max([newest, *ORDER_TIME.findall(file.read(HEAD_CHARS))])
    if newest and f"{newest}Z" >= started:
        with suppress(ValueError, OverflowError):
            after = datetime.fromisoformat(newest) + timedelta(milliseconds=1)
            return f"{after.isoformat(timespec='milliseconds')}Z"
    return None


def _problem(record: dict[str, Any], transcript: bytes) -> str | None:
    if record["version"] > RECORD_VERSION:
        return "it is from a newer Seatrial"
    if missing := [key for key in READ_KEYS if key not in record]:
        raise KeyError(missing[0])
    told = re.search(rb"^record +(\w+)\nverdict +(\w+)\n\Z", transcript, re.MULTILINE)
    if record["verdict"] is None:  # its run was killed, or is still going. It claims nothing
        return "it has no verdict, and its transcript has one" if re.search(rb"(?m)^verdict ", transcript) else None
    checks, waivers = [Check(**check) for check in record["checks"]], [Waiver(**waiver) for waiver in record["waivers"]]
    if record["verdict"] != overall(checks):
        return f"its verdict is {record['verdict']}, and its checks give {overall(checks)}"
    if any(check.waived and not any(waiver.covers(check.name) for waiver in waivers) for check in checks):
        return "a check is waived without a waiver"
    if hashlib.sha256(transcript).hexdigest() != record["transcript_sha256"]:
        return "its transcript was changed"
    agrees = told and (told[1].decode(), told[2].decode()) == (record_hash(record), record["verdict"])
    return None if agrees else "it disagrees with its transcript"
