"""Have this home's commands act on a deployment in a cluster, or on this box again.

    python scripts/attach_cluster.py --shape prod.toml
    python scripts/attach_cluster.py --context lab --namespace llm
    python scripts/attach_cluster.py --off

The first rollout to a cluster does this by itself. A second operator does it to see and roll back what is live there.
"""

from dataclasses import dataclass

from pydantic import ValidationError

from seatrial.base.cluster import ClusterTarget
from seatrial.base.errors import BadInput, first_problem
from seatrial.box.attachment import attach
from seatrial.cli import command
from seatrial.render.shapefile import load_shape
from seatrial.spec.kubernetes import DEFAULT_NAME, KubernetesSpec


@dataclass
class Attached(command.Result):
    cluster: ClusterTarget | None

    def text(self) -> str:
        return f"This home's commands now act on {self.cluster or 'this box'}."


def attach_cluster(
    shape: str = "", context: str = "", namespace: str = "", name: str = "", off: bool = False
) -> Attached:
    given = {key: value for key, value in (("context", context), ("namespace", namespace), ("name", name)) if value}
    if off == bool(shape or given):
        raise BadInput("Give --shape, or --context and --namespace, or else --off alone.")
    table = source.shape.kubernetes if shape and (source := load_shape(shape)) else None
    if shape and table is None:
        raise BadInput(f"{source.path}: kubernetes: missing, so it names no cluster.")
    try:
        cluster = None if off else KubernetesSpec.model_validate((table.model_dump() if table else {}) | given).target
    except ValidationError as error:
        raise BadInput(f"--{first_problem(error, 'shape')}") from None
    attach(cluster)
    return Attached(cluster)


def main(argv: list[str] | None = None) -> int:
    name = f"The shape's kubernetes.name. Default: {DEFAULT_NAME}."
    parser = command.parser(__doc__, "shape", "context", "namespace", "off", name=name)
    return command.run_with_flags(attach_cluster, parser.parse_args(argv))


if __name__ == "__main__":
    raise SystemExit(main())
