"""Whether a shape runs on a box or in a cluster, and whether its keys suit that place."""

from seatrial.base.errors import BadInput
from seatrial.base.tomlfile import report_mistakes
from seatrial.render.shapefile import ShapeFile
from seatrial.runtimes import default_runtime, is_in_cluster
from seatrial.spec.kubernetes import KubernetesSpec, cluster_mistakes


def cluster_of(source: ShapeFile, runtime: str | None = None) -> KubernetesSpec | None:
    """Return the cluster that the shape runs in, or None for a box. Raise if it has keys that do not work there."""
    shape, own_runtime = source.shape, default_runtime(source.shape, source.board)
    if shape.kubernetes and not is_in_cluster(own_runtime):
        problem = f"it is {own_runtime!r}, and the shape has a [kubernetes] table"
        raise BadInput(f"{source.path}: runtime: {problem}. Keep one.")
    for name, lane in shape.lanes.items():
        if lane.resources and not shape.kubernetes:
            problem = "these are a pod's, and there is no [kubernetes] table"
            raise BadInput(f"{source.path}: lanes.{name}.resources: {problem}.")
    if not is_in_cluster(runtime or own_runtime):
        return None
    if shape.kubernetes is None:
        raise BadInput(f"{source.path}: kubernetes: missing. Add that table, with `context` and `namespace`.")
    mistakes = [f"{mistake.key}: {mistake}" for mistake in cluster_mistakes(shape)]
    mistakes += [
        f"lanes.{name}.mounts: not supported on Kubernetes: {mount.source} is not a read-only file of up to 1 MiB."
        for name, lane in shape.lanes.items()
        for mount in lane.mounts
        if mount.source not in source.copied_files
    ]
    if mistakes:
        raise report_mistakes(source.path, mistakes)
    return shape.kubernetes
