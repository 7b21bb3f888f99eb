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
