"""What a model keeps for each request, read from its config.json or its GGUF header.

A figure is exact only when all that bears on the cache is understood. Otherwise it is an estimate or unknown.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seatrial.base.errors import BadInput
from seatrial.base.files import read_json
from seatrial.models.geometry_config import from_config
from seatrial.models.geometry_gguf import from_gguf
from seatrial.models.geometry_sizes import Geometry as Geometry
from seatrial.models.gguf_header import gguf_header


def read_geometry(model: Path) -> Geometry | None:
    """Read a checkpoint's folder or a GGUF file. Return None if it is missing or not understood."""
    try:
        if not model.is_dir():
            with model.open("rb") as file:
                return geometry_of(gguf_header(file))
        config = read_json(model / "config.json", limit_mib=16)
        if (beside := model / "hf_quant_config.json").exists():  # where ModelOpt states the type of the cache
            config = {"quantization_config": read_json(beside, limit_mib=16)} | config
        return geometry_of(config)
    except (OSError, BadInput, ValueError):
        return None


def geometry_of(config_or_header: Mapping[str, Any]) -> Geometry | None:
    """Read a parsed config.json or the keys of a GGUF header. Return None if it is not understood."""
    try:
        return (from_gguf if "general.architecture" in config_or_header else from_config)(config_or_header)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
        return None
