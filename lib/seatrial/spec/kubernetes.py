"""The `[kubernetes]` table of a shape, and what a shape cannot ask for in a cluster."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from seatrial.base.cluster import ClusterTarget
from seatrial.base.errors import BadKey
from seatrial.base.tomlfile import Table
from seatrial.spec.key_types import NumberAsText, Text, Word, matching

if TYPE_CHECKING:
    from seatrial.spec.shape import Shape

DEFAULT_NAME = "seatrial"
Namespace = Annotated[str, matching(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "Use up to 63 of a-z, 0-9 and -.")]
Prefix = Annotated[str, matching(r"[a-z]([a-z0-9-]{0,18}[a-z0-9])?", "Use up to 20 of a-z, 0-9 and -, from a letter.")]
ObjectName = Annotated[str, matching(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", "Name an object of the cluster.")]
Quantity = Annotated[
    str, NumberAsText, matching(r"\d+(\.\d+)?(m|k|[KMGTP]i|[MGTP])?", 'Write an amount, such as "500m" or "8Gi".')
]
Resource = Annotated[
    str,
    matching(
        r"cpu|memory|ephemeral-storage|hugepages-\w+|[a-z0-9.-]+/[\w.-]+",
        'Name cpu, memory, ephemeral-storage, hugepages-SIZE, or a device such as "nvidia.com/gpu".',
    ),
]
NOT_IN_A_CLUSTER = {
    "gpus": 'Kubernetes chooses the cards. For several, set resources."nvidia.com/gpu"',
    "workers": "a lane there runs on one node",
    "on_demand": "no watcher runs there to wake a lane",
    "mmproj": "a projector is not put on the volume",
    "adapter": "an adapter is not put on the volume",
    "kv_scales": "calibrated scales are not put on the volume",
    "kv_cache": "the 6-bit cache's plug-in is not put on the volume",
}


class Toleration(Table):
    key: Word
    value: str | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None


class KubernetesSpec(Table):
    context: Text
    namespace: Namespace
    name: Prefix = DEFAULT_NAME  # starts the name of each object, and is in its labels
    service_type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    claim: ObjectName | None = None  # one that exists, in place of Seatrial's own
    storage: Quantity = "200Gi"
    storage_class: ObjectName | None = None
    access_mode: Literal["ReadWriteOnce", "ReadWriteMany"] = "ReadWriteOnce"
    upload_models: bool = False  # fetch them on this machine and copy them in, for a cluster that cannot reach the hub
    node_selector: dict[Word, str] = Field(default_factory=dict)
    tolerations: list[Toleration] = Field(default_factory=list)
    runtime_class: ObjectName | None = None
    image_pull_secrets: list[ObjectName] = Field(default_factory=list)

    @property
    def target(self) -> ClusterTarget:
        return ClusterTarget(self.context, self.namespace, self.name)

    @property
    def claim_name(self) -> str:
        return self.claim or f"{self.name}-models"

    def for_pods(self) -> dict[str, Any]:
        """Return the keys that a running pod depends on."""
        keys = {"claim", "access_mode", "node_selector", "tolerations", "runtime_class", "image_pull_secrets"}
        return self.model_dump(include=keys, exclude_defaults=True)


def cluster_mistakes(shape: Shape) -> Iterator[BadKey]:
    """Yield each key that would mean nothing in a cluster. None is left out in silence."""
    refused = {
        f"lanes.{name}.{key}": why
        for name, lane in shape.lanes.items()
        for key, why in NOT_IN_A_CLUSTER.items()
        if getattr(lane, key)
    }
    for key in shape.limits.model_dump(exclude_none=True):
        refused[f"limits.{key}"] = "Seatrial does not read a node's memory or temperature"
    for key in shape.watch.model_dump(exclude_defaults=True, exclude={"enabled"}):
        refused[f"watch.{key}"] = "no watcher runs there, and Kubernetes restarts what dies"
    for key in shape.model_dump(exclude_defaults=True, include={"ab", "tune"}):
        refused[key] = "the timings of `ab` and `tune` would go through a tunnel, which spoils them"
    if shape.gateway.is_exposed:
        refused["gateway.bind"] = "the gateway is a Service. To open it, set kubernetes.service_type"
    for key, why in refused.items():
        yield BadKey(key, f"not supported on Kubernetes: {why}. Remove this key.")
