"""On a GPU the kernels run on it. Elsewhere they run in Triton's interpreter."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from seatrial.spec.board import read_machine


def choose_device():
    if torch.cuda.is_available():
        os.environ.pop("TRITON_INTERPRET", None)
        return "cuda"
    if read_machine().gpus or shutil.which("tegrastats") or Path("/dev/nvidia0").exists():
        raise pytest.UsageError(f"This machine has a GPU, and torch {torch.__version__} cannot use it. Fix that first.")
    os.environ["TRITON_INTERPRET"] = "1"
    return "cpu"


DEVICE = choose_device()


def pytest_report_header():
    import triton  # only once the mode is chosen

    mode = f"GPU, {torch.cuda.get_device_name()}" if DEVICE == "cuda" else "interpreter (no GPU)"
    return f"kernel mode: {mode}, Triton {triton.__version__}"
