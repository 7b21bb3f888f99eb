"""Docker and its images before any service starts: what an image needs, and running one command in it."""

import json
import platform
import re
import secrets
import subprocess
from contextlib import suppress
from pathlib import Path
from shutil import which
from tempfile import NamedTemporaryFile
from typing import Any

from seatrial.base import paths, runner
from seatrial.base.errors import CheckFailed, CouldNotRun
from seatrial.base.files import GIB, content_hash
from seatrial.engines.common import KnownImage
from seatrial.runtimes.common import ImageNeeds
from seatrial.runtimes.compose_file import GPU_ULIMITS
from seatrial.spec.board import Board
from seatrial.spec.release import Release, Service

PULL_GROWTH = 3  # a pull holds each layer packed and unpacked, and unpacked it is about twice the size
CONTAINERD_ROOT = Path("/var/lib/containerd")
GPU_HOOK = "nvidia-container-runtime-hook"  # Docker serves a device reservation through this
CONFIGURE_TOOLKIT = "sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker"


def docker_info() -> dict[str, Any]:
    try:
        info: dict[str, Any] = json.loads(runner.run(["docker", "info", "--format", "{{json .}}"], timeout_s=30))
    except CouldNotRun as error:
        info = {"ServerErrors": [str(error)]}
    if info.get("ServerErrors"):
        raise CouldNotRun(f"{info['ServerErrors'][0]}\nStart Docker and join its group, or pass --runtime process.")
    return info


def image_id(image: str) -> str | None:
    found = runner.attempt(["docker", "image", "inspect", "--format", "{{.Id}}", image])
    return found.strip() if found else None


def image_layers(image: str) -> str:
    """Identify an image between boxes. Its id would not: that depends on how each Docker stores its images."""
    return content_hash(runner.run(["docker", "image", "inspect", "--format", "{{json .RootFS.Layers}}", image]))


def program_id(service: Service) -> str | None:
    return image_id(str(service.image))


def image_bytes(release: Release, image: str) -> int | None:
    """Return the size of the gateway's own layers. Its base image stays."""

    def size(name: str) -> int | None:
        found = runner.attempt(["docker", "image", "inspect", "--format", "{{.Size}}", name])
        return int(found) if found else None

    whole = size(image)
    if whole is None or runner.attempt(["docker", "ps", "--all", "--quiet", f"--filter=ancestor={image}"]) != "":
        return None
    return max(whole - (size(release.shape.gateway.base_image) or 0), 0)


def remove_image(image: str) -> None:
    runner.run(["docker", "image", "rm", image])


def gpu_access(board: Board) -> str | None:
    info = docker_info()
    if "nvidia" in (info.get("Runtimes") or {}):
        return "Docker has the `nvidia` runtime"
    if board.gpu_access == "reservation" and (
        which(GPU_HOOK) or "nvidia.com/gpu" in str(info.get("DiscoveredDevices"))
    ):
        return "the NVIDIA Container Toolkit is installed"
    install = "" if which("nvidia-ctk") else "sudo apt-get install nvidia-container-toolkit && "
    raise CheckFailed(
        f"Docker has no `nvidia` runtime, so no container gets the GPU. Run `{install}{CONFIGURE_TOOLKIT}`"
    )


def image_needs(service: Service, known: KnownImage) -> ImageNeeds | None:
    image, info = str(service.image), docker_info()
    is_in_containerd = "containerd.snapshotter" in str(info.get("DriverStatus")) and CONTAINERD_ROOT.exists()
    folder = CONTAINERD_ROOT if is_in_containerd else Path(info.get("DockerRootDir") or "/var/lib/docker")
    if (env := runner.attempt(["docker", "image", "inspect", "--format", "{{json .Config.Env}}", image])) is not None:
        declared = re.search(r'"CUDA_VERSION=(\d+)', env)
        return ImageNeeds(int(declared[1]) if declared else known.cuda_major, 0, folder)
    return ImageNeeds(known.cuda_major, _pull_gib(image) or known.disk_gib, folder)


def run_once(service: Service, argv: list[str], timeout_s: float) -> subprocess.CompletedProcess[str]:
    name, gpus = f"{paths.project()}-once-{secrets.token_hex(4)}", ",".join(map(str, service.gpus))
    # If memory runs out, the kernel kills this before a live lane.
    options = ["--rm", "--name", name, "--pull=never", "--network=none", "--oom-score-adj=1000"]
    if service.gpu_access != "none":  # as the service has them, since a daemon may refuse these
        options += ["--ipc=host", *(f"--ulimit={limit}={value}" for limit, value in GPU_ULIMITS.items())]
    if service.gpu_access == "runtime":
        options += ["--runtime=nvidia", *([f"--env=NVIDIA_VISIBLE_DEVICES={gpus}"] if gpus else [])]
    if service.gpu_access == "reservation":
        options.append(f'--gpus="device={gpus}"' if gpus else "--gpus=all")
    options += [f"--env={variable}={value}" for variable, value in service.env.items() if "\n" in value]
    for mount in service.mounts:
        if Path(mount.source).exists():  # a model may not be fetched yet
            fields = ("type=bind", f"source={mount.source}", f"target={mount.target}", "readonly")
            options.append("--mount=" + ",".join('"' + field.replace('"', '""') + '"' for field in fields))
    try:
        with NamedTemporaryFile("w") as variables:  # not in the argv, since a proxy's URL may hold its password
            variables.writelines(f"{key}={value}\n" for key, value in service.env.items() if "\n" not in value)
            variables.flush()
            docker = ["docker", "run", *options, f"--env-file={variables.name}", f"--entrypoint={argv[0]}"]
            return runner.outcome([*docker, str(service.image), *argv[1:]], timeout_s=timeout_s)
    except BaseException:  # the container outlives a client that is killed
        runner.attempt(["docker", "rm", "--force", name])
        raise


def _pull_gib(image: str) -> float | None:
    """Ask the registry how much disk a pull takes. This fetches no layer."""
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine())
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        found = json.loads(runner.attempt(["docker", "manifest", "inspect", "--verbose", image]) or "")
        for entry in found if isinstance(found, list) else [found]:
            if entry["Descriptor"]["platform"]["architecture"] == architecture:
                layers = (entry.get("SchemaV2Manifest") or entry["OCIManifest"])["layers"]
                return float(PULL_GROWTH * sum(layer["size"] for layer in layers) / GIB)
    return None
