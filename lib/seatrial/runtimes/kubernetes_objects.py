"""The Kubernetes objects of a release. Pure, but for reading the home's copies of small files."""

import base64
import math
import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

from seatrial.base import paths
from seatrial.base.cluster import ROLE, ClusterTarget, Manifest
from seatrial.base.files import content_hash
from seatrial.base.shared_files import config_map_name
from seatrial.runtimes.compose_file import GATEWAY_MOUNT, STOP_GRACE_S
from seatrial.spec.kubernetes import KubernetesSpec
from seatrial.spec.release import Release, Service
from seatrial.spec.shape import GATEWAY

VOLUME = PurePosixPath("/models")
GATEWAY_SOURCE = "/opt/seatrial"
INSTANCE, HASH = "seatrial/instance", "seatrial/hash"
GPU = "nvidia.com/gpu"
SHARED = ("cpu", "memory", "ephemeral-storage")
LEAST_BOOT_S = 600
BOOT_PROBE_S = 2


def object_name(cluster: ClusterTarget, instance: str) -> str:
    """Return the name of an instance's Deployment, Service and Secret, which must be one label of DNS."""
    if instance == GATEWAY:
        return cluster.gateway
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,28}[a-z0-9])?", instance):
        instance = f"{re.sub('[._]', '-', instance.lower())[:28]}-{content_hash(instance)[:6]}"
    return f"{cluster.name}-lane-{instance}"


def literal(text: str) -> str:
    """Escape `$`, since Kubernetes would expand `$(NAME)`."""
    return text.replace("$", "$$")


def instance_objects(cluster: ClusterTarget, release: Release, service: Service) -> list[Manifest]:
    """Return all that an instance needs but its Secret, in the order in which to apply it."""
    name, is_gateway = object_name(cluster, service.instance), service.name == GATEWAY
    own = cluster.labels | {ROLE: "service", INSTANCE: name}
    files = _gateway_files(cluster, release) if is_gateway else _mounted_files(cluster, service)
    pod = pod_spec(cluster, release, [_container(name, service)], is_writer=False)
    for at, (source, mount) in enumerate(_volumes(cluster, release, service, files)):
        pod["volumes"].append({"name": f"own-{at}", **source})
        pod["containers"][0]["volumeMounts"].append({"name": f"own-{at}", **mount})
    marks = {"annotations": {INSTANCE: service.instance, HASH: service.hash}, "labels": own}
    spec = {"replicas": 1, "strategy": {"type": "Recreate"}, "selector": {"matchLabels": own}}
    spec |= {"progressDeadlineSeconds": 2 * _boot_s(service), "template": {"metadata": marks, "spec": pod}}
    deployment = cluster.manifest("Deployment", name, "service", spec=spec)
    deployment["metadata"] |= marks
    # The routes say which lane gets traffic. A ready one must not have to wait for its address to spread.
    kind = {"type": service.placement["service_type"]} if is_gateway else {"publishNotReadyAddresses": True}
    ports = [{"name": "http", "port": service.port}]
    address = cluster.manifest("Service", name, "service", spec={"selector": own, "ports": ports, **kind})
    return [*files, *([] if is_gateway else [_lanes_policy(cluster)]), address, deployment]


def secret_object(cluster: ClusterTarget, name: str, role: str, values: dict[str, str]) -> Manifest:
    data = {key: base64.b64encode(value.encode()).decode() for key, value in values.items()}
    secret = cluster.manifest("Secret", name, role, data=data)
    secret["metadata"]["labels"][INSTANCE] = name
    return secret


def from_secret(name: str, key: str, *, is_required: bool) -> dict[str, Any]:
    return {"name": key, "valueFrom": {"secretKeyRef": {"name": name, "key": key, "optional": not is_required}}}


def claim_object(cluster: ClusterTarget, spec: KubernetesSpec) -> Manifest:
    claim: Manifest = {"accessModes": [spec.access_mode], "resources": {"requests": {"storage": spec.storage}}}
    claim |= {"storageClassName": spec.storage_class} if spec.storage_class else {}
    return cluster.manifest("PersistentVolumeClaim", spec.claim_name, "volume", spec=claim)


def spec_of(release: Release) -> KubernetesSpec:
    if release.cluster is None:
        raise ValueError(f"{release.title} was not rendered for a cluster")
    return release.cluster


def pod_spec(cluster: ClusterTarget, release: Release, containers: list[Manifest], *, is_writer: bool) -> Manifest:
    """Return what every pod shares: the volume, and where it may run."""
    spec, mount = spec_of(release), {"name": "models", "mountPath": str(VOLUME), "readOnly": not is_writer}
    together = {"labelSelector": {"matchLabels": cluster.labels}, "topologyKey": "kubernetes.io/hostname"}
    optional = {
        "nodeSelector": spec.node_selector,
        "tolerations": [
            {"operator": "Exists" if each.value is None else "Equal", **each.model_dump(exclude_none=True)}
            for each in spec.tolerations
        ],
        "runtimeClassName": spec.runtime_class,
        "imagePullSecrets": [{"name": name} for name in spec.image_pull_secrets],
        # The scheduler does not know that such a volume attaches to one node at a time.
        "affinity": spec.access_mode == "ReadWriteOnce"
        and {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [together]}},
    }
    return {
        "containers": [container | {"volumeMounts": [mount]} for container in containers],
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": spec.claim_name}}],
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT
        "terminationGracePeriodSeconds": STOP_GRACE_S,
        **{key: value for key, value in optional.items() if value},
    }


def _container(name: str, service: Service) -> Manifest:
    requests = service.placement.get("resources", {})
    health = {"httpGet": {"path": "/health", "port": service.port}, "timeoutSeconds": 10}
    secrets = [from_secret(name, key, is_required=is_required) for key, is_required in service.secrets.items()]
    return {
        "name": "main",
        "image": service.image,
        "imagePullPolicy": "IfNotPresent",
        "command": [*map(literal, service.command)],
        "args": [*map(literal, service.arguments)],
        "env": [*({"name": key, "value": literal(value)} for key, value in sorted(service.env.items())), *secrets],
        "ports": [{"containerPort": service.port}],
        # A device must have a limit. Memory gets none, since a model's files count towards it.
        "resources": {
            "requests": requests,
            "limits": {key: amount for key, amount in requests.items() if key not in SHARED},
        },
        "startupProbe": health
        | {"periodSeconds": BOOT_PROBE_S, "failureThreshold": math.ceil(_boot_s(service) / BOOT_PROBE_S)},
        "readinessProbe": health | {"periodSeconds": 2, "failureThreshold": 5},
        "livenessProbe": health | {"periodSeconds": 10, "failureThreshold": 30},
    }


def _boot_s(service: Service) -> int:
    return max(service.boot_timeout_s, LEAST_BOOT_S)


def _volumes(
    cluster: ClusterTarget, release: Release, service: Service, files: list[Manifest]
) -> Iterable[tuple[Manifest, Manifest]]:
    """Yield the source and the mount of each volume but the models'."""
    names = [file["metadata"]["name"] for file in files]
    if service.name == GATEWAY:
        items = [{"key": _key_of(path), "path": path} for path in release.gateway_files]
        yield {"configMap": {"name": names[0], "items": items}}, {"mountPath": GATEWAY_SOURCE}
        yield {"configMap": {"name": config_map_name(cluster, paths.routes_file())}}, {"mountPath": str(GATEWAY_MOUNT)}
        return
    yield {"emptyDir": {"medium": "Memory"}}, {"mountPath": "/dev/shm"}  # vLLM's processes talk through it
    for name, mount in zip(names, service.mounts, strict=True):
        yield {"configMap": {"name": name, "defaultMode": 0o555}}, {"mountPath": mount.target, "subPath": "file"}


def _gateway_files(cluster: ClusterTarget, release: Release) -> list[Manifest]:
    data = {_key_of(path): text for path, text in release.gateway_files.items()}
    return [cluster.manifest("ConfigMap", f"{cluster.name}-file-{content_hash(data)}", "file", data=data)]


def _mounted_files(cluster: ClusterTarget, service: Service) -> list[Manifest]:
    contents = [(paths.home() / mount.source).read_bytes() for mount in service.mounts]
    return [
        cluster.manifest(
            "ConfigMap",
            f"{cluster.name}-file-{content_hash(content)}",
            "file",
            binaryData={"file": base64.b64encode(content).decode()},
        )
        for content in contents
    ]


def _key_of(path: str) -> str:
    return path.replace("/", ".")


def _lanes_policy(cluster: ClusterTarget) -> Manifest:
    """A lane has no key, and may be a candidate. So only the gateway reaches it, where the network enforces that."""
    others = [{"key": INSTANCE, "operator": "NotIn", "values": [cluster.gateway]}]
    lanes = {"matchLabels": cluster.labels | {ROLE: "service"}, "matchExpressions": others}
    gateway = {"podSelector": {"matchLabels": cluster.labels | {INSTANCE: cluster.gateway}}}
    spec = {"podSelector": lanes, "policyTypes": ["Ingress"], "ingress": [{"from": [gateway]}]}
    return cluster.manifest("NetworkPolicy", f"{cluster.name}-lanes", "service", spec=spec)
