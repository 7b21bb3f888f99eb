"""The released Seatrial, unpacked from this repository's history."""

import subprocess
from pathlib import Path

from tests.support.box import unavailable

COMMIT = "5f7bcb9"
ROOT = Path(__file__).parents[2]


def unpack_release(folder):
    archive = subprocess.run(["git", "-C", ROOT, "archive", COMMIT], capture_output=True)
    if archive.returncode:
        unavailable(f"this clone does not have the commit {COMMIT}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def lost_keys(before, after, place=""):
    """Yield each key of the released JSON that today's lacks, or whose table or list has become something else."""
    if isinstance(before, dict | list) and not isinstance(after, type(before)):
        yield place
    elif isinstance(before, dict):
        for key, value in before.items():
            yield from lost_keys(value, after[key], f"{place}/{key}") if key in after else [f"{place}/{key}"]
    elif isinstance(before, list) and before and isinstance(before[0], dict):  # any row may be the same one
        yield from min(
            (list(lost_keys(before[0], row, f"{place}[]")) for row in after), key=len, default=[f"{place}[]"]
        )
