import json
from pathlib import Path

import jsonschema
import pytest

from seatrial.base.tomlfile import read_toml
from seatrial.scripts.render_schema import render_schema

ROOT = Path(__file__).parents[2]
SHIPPED = {"shape": "shapes/*.toml", "board": "shapes/boards/*.toml", "target": "*.target.toml"}


@pytest.mark.parametrize("kind", SHIPPED)
def test_the_published_schema_is_current_and_takes_what_is_shipped(kind):
    schema = json.loads((ROOT / "docs" / "schemas" / f"{kind}.json").read_text())
    assert schema == render_schema(kind).schema, f"Run: invoke schema --of {kind} > docs/schemas/{kind}.json"
    for path in ROOT.glob(SHIPPED[kind]):
        jsonschema.validate(read_toml(path), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(read_toml(path) | {"typo": 1}, schema)


def test_the_shapes_schema_knows_arms_and_numbers_for_text():
    shape, schema = read_toml(ROOT / "shapes/cpu-small.toml"), render_schema().schema
    shape["arms"]["q4"] |= {"env": {"THREADS": 4}, "accept": {"known_answers": [{"prompt": "6 x 7?", "expect": 42}]}}
    jsonschema.validate(shape, schema)
    shape["arms"]["q4"]["contxt"] = 1
    with pytest.raises(jsonschema.ValidationError, match="contxt"):
        jsonschema.validate(shape, schema)
