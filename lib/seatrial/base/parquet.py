"""Parquet files, which is how the Hugging Face hub keeps data sets. Reading one needs the `train` extra."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from seatrial.base import extras
from seatrial.base.errors import BadInput, first_line

SUFFIXES = (".parquet", ".pq")
BATCH_ROWS = 64  # few, since a row may hold pictures
BUFFER_BYTES = 2**20


def is_parquet(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(5) == b"PAR1\x15" or path.suffix.lower() in SUFFIXES
    return False


def parquet_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row with its place for a message. A class that is stored as a number is given by its name."""
    extras.require("train", "pyarrow")
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False) as file:
            classes = _class_names(file.schema_arrow.metadata)
            rows = (row for batch in file.iter_batches(BATCH_ROWS, use_threads=False) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                named = {key: names.get(row[key]) for key, names in classes.items() if isinstance(row.get(key), int)}
                yield f"{path}: row {number}", {key: _without_nulls(value) for key, value in (row | named).items()}
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = first_line(error).rstrip(".")
        raise BadInput(f"{path}: not a whole Parquet file: {cause:.200}. Download it again.") from None


def _class_names(metadata: Any) -> dict[str, dict[int, str]]:
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        classes = {key: kind for key, kind in features.items() if isinstance(kind, dict) and "names" in kind}
        return {key: dict(enumerate(kind["names"])) for key, kind in classes.items()}
    return {}


def _without_nulls(value: Any) -> Any:
    """Parquet gives each table of a column the keys of all the others, as nulls. A call must not learn those."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value
