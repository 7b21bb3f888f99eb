"""Reading a Deployment and its pod as an instance."""

import base64
import re

from seatrial.base.cluster import Manifest
from seatrial.runtimes.kubernetes_objects import HASH, INSTANCE
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import split_instance_name

PASSING_WAITS = ("ContainerCreating", "PodInitializing", "CrashLoopBackOff", "ErrImagePull")  # the last is tried again
LACKS_ROOM = re.compile(r"Insufficient |Too many pods|exceeded quota")
# The scheduler's words if, on every node, no other pod is in the way.
FITS_NOWHERE = re.compile(r"preemption: 0/\d+ nodes are available: \d+ Preemption is not helpful for scheduling\.")


def observed(deployment: Manifest, related: list[Manifest]) -> Observed:
    """`related` holds the pods and Secrets of any instances."""
    metadata = deployment["metadata"]
    own = [found for found in related if found["metadata"]["labels"].get(INSTANCE) == metadata["name"]]
    pod = newest_pod(own)
    template, status = pod or deployment["spec"]["template"], pod["status"] if pod else {}
    container, now = template["spec"]["containers"][0], (status.get("containerStatuses") or [{}])[0]
    state = now.get("state", {})
    has_exited = "terminated" in state or state.get("waiting", {}).get("reason") == "CrashLoopBackOff"
    is_wanted = bool(deployment["spec"]["replicas"]) and "deletionTimestamp" not in metadata
    ended = state.get("terminated") or now.get("lastState", {}).get("terminated") or {}
    env = {each["name"]: _unescaped(each.get("value", "")) for each in container.get("env", [])}
    for secret in [found for found in own if found["kind"] == "Secret"]:
        env |= {key: base64.b64decode(value).decode(errors="replace") for key, value in secret.get("data", {}).items()}
    why_waiting = why_pod_waits(pod) if pod else _condition(deployment, "ReplicaFailure", "True")
    name, slot = split_instance_name(metadata["annotations"][INSTANCE])
    return Observed(
        name=name,
        slot=slot,
        runtime="kubernetes",
        hash=template["metadata"].get("annotations", {}).get(HASH, ""),
        running=is_wanted and not has_exited,
        healthy=is_wanted and _condition(pod or {}, "Ready", "True") is not None,
        started_at=state.get("running", {}).get("startedAt") or metadata["creationTimestamp"],
        restarts=now.get("restartCount", 0),
        exit_code=ended.get("exitCode"),
        image=container["image"],
        argv=[*map(_unescaped, (*container.get("command", []), *container.get("args", [])))],
        env=env,
        program=f"{container['image']} {now.get('imageID', '')}".strip(),
        pod=pod["metadata"]["name"] if pod else None,
        why_waiting=why_waiting,
        has_no_place=_lacks_room((_condition(pod, "PodScheduled", "False") if pod else why_waiting) or ""),
    )


def newest_pod(objects: list[Manifest]) -> Manifest | None:
    """Leave out those that are being deleted, and those that a node has evicted."""
    pods = [found for found in objects if found["kind"] == "Pod" and "deletionTimestamp" not in found["metadata"]]
    return max(
        pods, key=lambda pod: (pod["status"]["phase"] != "Failed", pod["metadata"]["creationTimestamp"]), default=None
    )


def why_pod_waits(pod: Manifest) -> str | None:
    status = pod["status"]
    for container in (*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])):
        waiting = container["state"].get("waiting", {})
        if waiting.get("reason", PASSING_WAITS[0]) not in PASSING_WAITS:
            return f"{waiting['reason']}: {waiting.get('message', '')}"
    unscheduled = _condition(pod, "PodScheduled", "False")
    return unscheduled and re.split(r"\.? (?:no new claims|preemption:)", unscheduled)[0]


def is_mounting(pod: Manifest) -> bool:
    """Tell whether the pod has a node, and still lacks its volumes or its network."""
    return _condition(pod, "PodReadyToStartContainers", "False") is not None and pod["status"]["phase"] == "Pending"


def _condition(found: Manifest, kind: str, status: str) -> str | None:
    conditions = found.get("status", {}).get("conditions", [])
    return next(
        (each.get("message", "") for each in conditions if (each["type"], each["status"]) == (kind, status)), None
    )


def _lacks_room(refusal: str) -> bool:
    """Tell whether stopping another pod could help."""
    return bool(LACKS_ROOM.search(refusal)) and not FITS_NOWHERE.search(refusal)


def _unescaped(text: str) -> str:
    return text.replace("$$", "$")
