"""What a model keeps for each request, read from its config.json or its GGUF header.

A figure is exact only when all that bears on the cache is understood. Otherwise it is an estimate or unknown.
"""

import json
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seatrial.base.errors import BadInput
from seatrial.base.files import read_text
from seatrial.models.geometry_config import from_config, max_context
from seatrial.models.geometry_families import IMPLIED_PERIODS
from seatrial.models.geometry_gguf import from_gguf, gguf_header
from seatrial.models.geometry_sizes import STATE_BYTES, Geometry

__all__ = [
    "IMPLIED_PERIODS",
    "STATE_BYTES",
    "Geometry",
    "from_config",
    "from_gguf",
    "geometry_of",
    "gguf_header",
    "max_context",
    "read_geometry",
]


def read_geometry(model: Path) -> Geometry | None:
    """Read a checkpoint's folder or a GGUF file. Return None if it is missing or not understood."""
    try:
        if not model.is_dir():
            with model.open("rb") as file:
                return geometry_of(gguf_header(file))
        config = json.loads(read_text(model / "config.json", limit_mib=16))
        if (beside := model / "hf_quant_config.json").exists():  # where ModelOpt states the type of the cache
            config = {"quantization_config": json.loads(read_text(beside, limit_mib=16))} | config
        return geometry_of(config)
    except (OSError, BadInput, ValueError, TypeError, RecursionError, struct.error):
        return None


def geometry_of(config_or_header: Mapping[str, Any]) -> Geometry | None:
    """Read a parsed config.json or the keys of a GGUF header. Return None if it is not understood."""
    try:
        return (from_gguf if "general.architecture" in config_or_header else from_config)(config_or_header)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
        return None
