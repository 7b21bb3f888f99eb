"""The plug-in with which stock vLLM serves the 6-bit cache.

It stands alone: a release copies it onto the engine's PYTHONPATH under another name, so its imports are relative.
"""

import os
import sys

SCALES_VARIABLE = "SEATRIAL_KV_SCALES"
PROBE_VARIABLE = "SEATRIAL_KV_PROBE"  # only say whether this vLLM can serve the cache, and exit
CAN_SERVE = "The 6-bit cache can be served"
CANNOT_SERVE = "The 6-bit cache cannot be served"
IN_USE = "The 6-bit cache is in use"
PAGE_TOKENS = 128


class CannotServe(RuntimeError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{CANNOT_SERVE}: {cause}")


def register() -> None:
    """Add the attention backend. vLLM calls this in each of its processes, and even for `--help`."""
    if not os.environ.get(SCALES_VARIABLE):
        return
    import vllm

    try:
        from . import backend

        backend.register()
    except Exception as error:  # the hook is marked temporary, so a later vLLM may break the import in any way
        raise CannotServe(f"vLLM {vllm.__version__} lacks what the plug-in needs ({error}).") from None
    if os.environ.get(PROBE_VARIABLE):
        print(f"{CAN_SERVE} by vLLM {vllm.__version__}")
        sys.exit(0)
