"""The `kubernetes` runtime: each instance is a Deployment of one pod, with a Service that only the gateway calls.

A Deployment is never updated. A change boots another beside it, and the gateway's routes say which gets traffic.
"""

import base64
import gzip
import json
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from seatrial.base import paths
from seatrial.base.cluster import ROLE, KubectlFailed, attached, require_attached
from seatrial.base.errors import CouldNotRun
from seatrial.base.files import content_hash
from seatrial.base.secrets import secret
from seatrial.base.tunnel import close_tunnels
from seatrial.engines import ENGINES
from seatrial.engines.common import CONTAINER_HUB, KnownImage
from seatrial.runtimes.common import ImageNeeds, LaneInputs, render_gateway
from seatrial.runtimes.compose import CONTAINER_PORT, GATEWAY_PACKAGES
from seatrial.runtimes.compose import has_argv as has_argv
from seatrial.runtimes.compose import in_slot as in_slot
from seatrial.runtimes.compose_file import GATEWAY_MOUNT
from seatrial.runtimes.kubernetes_objects import (
    GATEWAY_SOURCE,
    GPU,
    INSTANCE,
    VOLUME,
    instance_objects,
    object_name,
    secret_object,
)
from seatrial.runtimes.kubernetes_pods import observed
from seatrial.runtimes.observed import Observed, newest_of_each
from seatrial.runtimes.portable import pack_release, unpack_release
from seatrial.spec.board import Board
from seatrial.spec.release import Release, Service, instance_name
from seatrial.spec.replicas import lane_name
from seatrial.spec.shape import GATEWAY, GatewaySpec, LaneSpec

BINDS_AS_ROOT = True
STORED_RELEASE = "release.json.gz"


def lane_service(inputs: LaneInputs) -> Service:
    """Nothing in it is a path of this machine, so every operator renders the same hash."""
    lane, engine, port = inputs.lane, ENGINES[inputs.lane.engine], inputs.lane.port or CONTAINER_PORT
    gpus = {GPU: str(engine.cache(lane, True).gpu_count)} if inputs.board.gpu_access != "none" else {}
    model = model_on_volume(lane, inputs.model, inputs.model_fingerprint)
    names_its_gpu = any(key.startswith("nvidia.com/") or key.endswith("/gpu") for key in lane.resources)
    mounts = [mount.model_copy(update={"source": _within(mount.source, paths.home())}) for mount in inputs.mounts]
    return Service(
        name=inputs.name,
        image=inputs.image,
        command=inputs.command_in_image,
        arguments=engine.arguments(lane_name(inputs.name), lane, model, "0.0.0.0", port),
        port=port,
        env=engine.environment(CONTAINER_HUB) | lane.env,
        secrets=dict.fromkeys(lane.secrets, True),
        mounts=mounts,
        health_url=f"http://127.0.0.1:{port}/health",
        boot_timeout_s=lane.boot_timeout_s,
        placement={"resources": lane.resources if names_its_gpu else gpus | lane.resources},
    )


def gateway_files(gateway: GatewaySpec) -> dict[str, str]:
    return {}


def gateway_service(gateway: GatewaySpec, files_hash: str) -> Service:
    """No image is built: the source comes from a ConfigMap, and any packages that the image lacks from the volume."""
    folders = [GATEWAY_SOURCE, gateway_packages_folder(gateway.base_image)]
    launcher = f"import sys; sys.path += {folders!r}; from seatrial_gateway.main import main; sys.exit(main())"
    return render_gateway(
        gateway,
        bind="0.0.0.0",
        folder=GATEWAY_MOUNT,
        flags=["--in-cluster"],
        image=gateway.base_image,
        command=["python3", "-c", launcher],
        health_url=f"http://127.0.0.1:{gateway.port}/health",
        boot_timeout_s=300,
        placement={"its code": files_hash},
    )


def gateway_packages_folder(image: str) -> str:
    return str(VOLUME / "python" / content_hash([image, GATEWAY_PACKAGES]))


def lane_url(service: Service) -> str:
    return f"http://{object_name(require_attached(), service.instance)}:{service.port}"


def listen_address(service: Service) -> str | None:
    return None


def store(release: Release) -> None:
    """Keep it in a Secret, since a proxy's URL in it may hold a password."""
    cluster, packed = require_attached(), gzip.compress(json.dumps(pack_release(release)).encode(), mtime=0)
    data = {STORED_RELEASE: base64.b64encode(packed).decode()}
    cluster.apply(cluster.manifest("Secret", f"{cluster.name}-release-{release.hash}", "release", data=data))


def read_stored_release(release_hash: str) -> Release | None:
    cluster = require_attached()
    with suppress(OSError, ValueError, LookupError, EOFError):
        if found := cluster.get("secret", f"{cluster.name}-release-{release_hash}"):
            return unpack_release(json.loads(gzip.decompress(base64.b64decode(found["data"][STORED_RELEASE]))))
    return None


def versions(release: Release) -> dict[str, str]:
    if not shutil.which("kubectl"):
        raise CouldNotRun("kubectl was not found. Install it.")
    told = json.loads(require_attached().kubectl("version", "--output=json"))
    return {"kubectl": told["clientVersion"]["gitVersion"], "kubernetes": told["serverVersion"]["gitVersion"]}


def gpu_access(board: Board) -> str | None:
    return None


def image_needs(service: Service, known: KnownImage) -> ImageNeeds | None:
    return None


def program_id(service: Service) -> str | None:
    return None


def run_once(service: Service, argv: list[str], timeout_s: float) -> subprocess.CompletedProcess[str]:
    raise CouldNotRun("In a cluster, an engine is asked nothing before its boot.")


def prepare(release: Release) -> dict[str, str]:
    """The Job that fetches the models pulls the images too."""
    return {name: str(service.image) for name, service in release.services.items()}


def program_change(service: Service, seen: Observed) -> str | None:
    return None


def instances(name: str | None = None) -> list[Observed]:
    if (cluster := attached()) is None:
        return []
    found = cluster.find("deployments,pods,secrets", f"{ROLE}=service")
    every = [observed(deployment, found) for deployment in found if deployment["kind"] == "Deployment"]
    return [seen for seen in every if name in (None, seen.name)]


def observe(name: str | None = None) -> dict[str, Observed]:
    return newest_of_each(instances(name))


def start(release: Release, service: Service) -> None:
    cluster, values = require_attached(), {name: secret(name) for name in service.secrets}
    own = secret_object(cluster, object_name(cluster, service.instance), "service", values)
    cluster.apply(own, *instance_objects(cluster, release, service))


def prepare_start(release: Release, service: Service) -> None:
    """Do nothing: no lane sleeps in a cluster."""


def undo_prepared() -> None:
    """Do nothing: nothing is prepared."""


def stop(name: str, slot: int | None = None) -> None:
    """Its Service stays, so that no cache of DNS holds an address that is gone."""
    cluster = require_attached()
    for own in [seen.slot for seen in instances(name)] if slot is None else [slot]:
        for kind in ("deployments", "secrets"):
            cluster.delete(kind, f"{ROLE}=service", f"{INSTANCE}={object_name(cluster, instance_name(name, own))}")
    if name == GATEWAY:
        close_tunnels()


def kill(name: str) -> None:
    stop(name)


def built_images(release: Release) -> list[str]:
    return []


def image_bytes(release: Release, image: str) -> int | None:
    return None


def remove_image(image: str) -> None:
    """Do nothing: no image is built."""


def clean() -> None:
    """The volume, the state and the releases stay, for a rollback."""
    require_attached().delete("jobs", f"{ROLE}=fetch")
    require_attached().delete("services,networkpolicies,configmaps,secrets", f"{ROLE} in (service,file,fetch)")


def logs(name: str, lines: int, slot: int | None = None) -> str:
    """If its container has restarted, the log of the one that died comes first."""
    found, text = [seen for seen in instances(name) if seen.pod and slot in (None, seen.slot)], ""
    for seen in newest_of_each(found).values():
        for flags in (["--previous"], []) if seen.restarts and seen.running else ([],):
            with suppress(KubectlFailed):  # it has not started yet
                text += require_attached().kubectl("logs", str(seen.pod), f"--tail={lines}", *flags)
    return "".join(text.splitlines(keepends=True)[-lines:])


def follow_command(name: str, lines: int, slot: int | None = None) -> list[str]:
    cluster = require_attached()
    deployment = object_name(cluster, instance_name(name, slot or 0))
    return cluster.argv("logs", "--follow", f"--tail={lines}", f"deployment/{deployment}")


def model_on_volume(lane: LaneSpec, model: str, fingerprint: str) -> str:
    """The volume is laid out as the cache is. A model of this machine goes into a folder for that state of it."""
    if not model.startswith("/"):
        return model
    if model != lane.model:
        return str(VOLUME / _within(model, paths.cache()))
    return str(VOLUME / "local" / content_hash([model, fingerprint]) / Path(model).name)


def _within(path: str, folder: Path) -> str:
    return str(Path(path).relative_to(folder)) if Path(path).is_relative_to(folder) else path
