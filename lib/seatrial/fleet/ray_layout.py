"""Why rented pods could not work as Ray's workers, or would expose it. Each reason is a refusal of the plan."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from seatrial.base.errors import CouldNotRun
from seatrial.fleet.provider_tables import PRIVATE_DOMAIN, RayHead, RunPod
from seatrial.fleet.ray_head import RayCluster, Unjoinable, ask_head
from seatrial.fleet.runpod import Pod

HEAD_PORTS = (6379, 8265, 10001)  # the cluster's, the dashboard's and the client's. Each lets anyone run code
FIRST_WORKER_PORT = 10002  # Ray's other processes take any free port from here up
RAY_START = re.compile(r"\bray\s+start\b(?:\\\n|[^;&|\n])*")  # up to the end of that command of a script
PORT_FLAG = re.compile(r"-port[ =](\d{1,5})\b")
OWN_NETWORK = re.compile(r"tailscale|wg-quick|wireguard|zerotier|netbird|openvpn|nebula")
RAYS_OWN_IMAGE = re.compile(r"(?:^|/)(?:rayproject|anyscale)/ray(?:-ml|-llm)?:(\d+\.\d+\.\d+)")


@dataclass(frozen=True)
class HeadCheck:
    """What was learnt from asking Ray's head once."""

    working: list[str] | None  # the addresses in its cluster: empty if it is down, and None if that is unknown
    refusals: list[str]  # why no worker may be rented for it
    why_unknown: str | None = None


def check_head(spec: RunPod, head: Pod | None, unproven: Collection[str]) -> HeadCheck:
    """Ask the head which workers are in its cluster, and judge whether a new one could join."""
    assert spec.ray is not None
    if head is None or not head.is_running:
        state = f"is {head.status.lower()}" if head else "is not in this RunPod account"
        remedy = "Name a running one, or set count = 0 to end the workers"
        return HeadCheck([], [f"Ray's head, the pod {spec.ray.pod_id}, {state}. {remedy}"])
    refusals = list(_head_pod_refusals(spec.ray, head))
    try:
        cluster = ask_head(spec, unproven)
    except Unjoinable as error:
        refusals = refusals or [str(error)]
        return HeadCheck([], refusals) if error.is_down else HeadCheck(None, refusals, str(error))
    except CouldNotRun as error:
        return HeadCheck(None, refusals, str(error))
    return HeadCheck(cluster.working, refusals or list(_cluster_refusals(spec, head, cluster)))


def table_refusals(spec: RunPod) -> Iterator[str]:
    """Judge what can be judged from the table alone."""
    command = " ".join(spec.command)
    starts = RAY_START.findall(command)
    if any("--address" in start and "--head" not in start for start in starts) and not OWN_NETWORK.search(command):
        yield (
            "fleet.runpod.command joins a Ray head that could not reach the pods, so they would bill without working. "
            "Use [fleet.runpod.ray], as docs/runpod.md shows"
        )
    chosen = [spec.ray.port] if spec.ray else [int(port) for port in PORT_FLAG.findall(" ".join(starts))]
    if exposed := _rays_ports(spec.ports, chosen, runs_ray=bool(starts or spec.ray)):
        yield f"fleet.runpod.ports would open Ray's {exposed} to the internet, where anyone could run code through it"
    if spec.ray is None:
        return
    if not spec.ray.host.endswith(PRIVATE_DOMAIN):
        yield (
            f"Ray's head must reach each worker, and {spec.ray.host} is outside RunPod's private network. "
            f"Run the head on a pod, and write its address as POD_ID{PRIVATE_DOMAIN}:{spec.ray.port}"
        )
    if not spec.global_networking:
        yield "the workers would have no private network. Set fleet.runpod.global_networking = true"
    tag = spec.image.rpartition("/")[2].partition(":")[2]
    if "@" not in spec.image and (not tag or tag.startswith(("latest", "nightly"))):
        yield f"{spec.image} changes over time, and a worker needs the head's own Ray and Python. Name a version"


def _head_pod_refusals(ray: RayHead, head: Pod) -> Iterator[str]:
    if head.address is None:
        yield f"Ray's head, the pod {ray.pod_id}, has no global networking. Turn it on, and restart that pod"
    if exposed := _rays_ports(head.ports, [ray.port], runs_ray=True):
        yield f"the head pod {ray.pod_id} exposes {exposed} to the internet, and Ray may listen there. Remove it"


def _cluster_refusals(spec: RunPod, head: Pod, cluster: RayCluster) -> Iterator[str]:
    if cluster.head != head.address:
        yield (
            f"Ray's head gives its address as {cluster.head}, which no worker can reach. "
            f"Start it again with --node-ip-address {head.address}"
        )
    if known := RAYS_OWN_IMAGE.search(spec.image):  # the tag of any other image says nothing certain
        python = "py" + "".join(cluster.python.split(".")[:2])
        if known[1] != cluster.ray or python not in re.split("[-@]", spec.image[known.end() :]):
            yield (
                f"the head has Ray {cluster.ray} and Python {cluster.python}, and {spec.image} does not name both. "
                f"Use rayproject/ray:{cluster.ray}-{python}-gpu"
            )


def _rays_ports(exposed: Iterable[str], chosen: Collection[int], *, runs_ray: bool) -> str:
    numbers = {port: int(number) for port in exposed if (number := port.partition("/")[0]).isdecimal()}
    return ", ".join(
        port
        for port, number in numbers.items()
        if number in (*HEAD_PORTS, *chosen) or (runs_ray and number >= FIRST_WORKER_PORT)
    )
