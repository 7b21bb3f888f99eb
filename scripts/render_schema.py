"""Print the JSON Schema of a shape, a board or a target file, for an editor to check and complete them with.

python scripts/render_schema.py --of shape
"""

import json
from dataclasses import dataclass
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from seatrial.base.errors import BadInput, suggest
from seatrial.base.tomlfile import Table
from seatrial.cli import command
from seatrial.fleet.targetfile import TargetSpec
from seatrial.spec.board import Board
from seatrial.spec.shape import Shape

FORMATS: dict[str, type[Table]] = {"shape": Shape, "board": Board, "target": TargetSpec}


@dataclass
class Schema(command.Result):
    schema: dict[str, Any]

    def as_json(self) -> dict[str, Any]:
        return self.schema

    def text(self) -> str:
        return json.dumps(self.schema, indent=2)


class ForToml(GenerateJsonSchema):
    """TOML has no null, and a key is its own title."""

    def nullable_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> dict[str, Any]:
        return {key: value for key, value in super().default_schema(schema).items() if value not in (None, {})}

    def normalize_name(self, name: str) -> str:
        return super().normalize_name(name).removesuffix("Spec")

    def model_schema(self, schema: Any) -> dict[str, Any]:
        return super().model_schema(schema) | {"title": self.normalize_name(schema["cls"].__name__)}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def encode_default(self, dft: Any) -> Any:
        return None if isinstance(dft, Table) else super().encode_default(dft)


def render_schema(of: str = "shape") -> Schema:
    if of not in FORMATS:
        raise BadInput(f"--of: there is no schema of {of!r}. {suggest(of, FORMATS)}")
    schema = FORMATS[of].model_json_schema(schema_generator=ForToml)
    if of == "shape":  # an arm may have any key of a lane
        arm, lane = schema["$defs"]["Arm"], schema["$defs"]["Lane"]
        arm |= {"properties": arm["properties"] | lane["properties"], "additionalProperties": False}
    return Schema({"$schema": ForToml.schema_dialect, **schema})


def main(argv: list[str] | None = None) -> int:
    args = command.parser(__doc__, "of").parse_args(argv)
    return command.run(lambda: render_schema(args.of or "shape"), args.json)


if __name__ == "__main__":
    raise SystemExit(main())
