"""A cap on this process's memory, so that a download beside live lanes fails before the kernel kills one of them."""

import os
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from seatrial.base.errors import CouldNotRun
from seatrial.base.files import MIB

LEAST_MIB = 512  # a download's threads and libraries reserve this much, though they touch little of it
# Hugging Face's Xet client buffers gigabytes, and each BLAS thread reserves a buffer of its own.
LEAN = {"HF_HUB_DISABLE_XET": "1", "OPENBLAS_NUM_THREADS": "1"}
# How a refused allocation reads when it was for a thread's stack, a shared library, a system call or native code.
OUT_OF_MEMORY = re.compile(
    r"can't start new thread|failed to map segment|cannot map zero-fill"
    r"|cannot allocate memory|malloc failure|bad_alloc",
    re.IGNORECASE,
)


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
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise CouldNotRun(
            f"Fetching needs more than the {allowance // MIB} MiB that it may take beside live lanes. "
            "Fetch after `seatrial down`, or use a model that needs no converting."
        ) from None
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
        for name, value in environment.items():
            os.environ.update({name: value}) if value is not None else os.environ.pop(name)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Tell whether memory ran out anywhere behind this error. Libraries wrap that in errors of their own."""
    while error is not None:
        if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error)):
            return True
        error = error.__cause__ or error.__context__
    return False
