"""A cap on this process's memory, so that a download beside live lanes fails before the kernel kills one of them."""

import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from seatrial.base.errors import CouldNotRun
from seatrial.base.files import MIB

LEAST_MIB = 512  # a download's threads and libraries reserve this much, though they touch little of it
# Hugging Face's Xet client buffers gigabytes, and each BLAS thread reserves a buffer of its own.
LEAN = {"HF_HUB_DISABLE_XET": "1", "OPENBLAS_NUM_THREADS": "1"}


@contextmanager
def capped_memory() -> Iterator[None]:
    """Cap this process and its children at half of the available memory. This needs neither root nor systemd."""
    allowance = max(psutil.virtual_memory().available // 2, LEAST_MIB * MIB)
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap = psutil.Process().memory_info().data + allowance
    environment = {name: os.environ.get(name) for name in LEAN}
    os.environ.update(LEAN)
    resource.setrlimit(resource.RLIMIT_DATA, (cap if soft == resource.RLIM_INFINITY else min(cap, soft), hard))
    try:
        yield
    except MemoryError:
        raise CouldNotRun(
            f"Fetching needs more than the {allowance // MIB} MiB that it may take beside live lanes. "
            "Fetch after `seatrial down`, or use a model that needs no converting."
        ) from None
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
        for name, value in environment.items():
            os.environ.update({name: value}) if value is not None else os.environ.pop(name)
