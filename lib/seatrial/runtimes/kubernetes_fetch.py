"""Putting a release's models on the cluster's volume with a Job, before anything changes.

The Job downloads what the hub has in the engine's format. A model of this machine, or one that must be converted,
is copied in through the Job's pod.
"""

import hashlib
import json
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from seatrial.base import paths
from seatrial.base.cluster import ROLE, ClusterTarget, KubectlFailed, Manifest, require_attached
from seatrial.base.console import Elapsed, say
from seatrial.base.errors import BadInput, CouldNotRun, SeatrialError
from seatrial.base.files import content_hash, file_fingerprint, file_hash
from seatrial.engines import ENGINES
from seatrial.engines.vllm_models import loads_consolidated
from seatrial.models import hub
from seatrial.models.hub_lookup import HubRepository, hub_token, look_up
from seatrial.runtimes import volume_filler
from seatrial.runtimes.compose import GATEWAY_PACKAGES
from seatrial.runtimes.kubernetes import gateway_packages_folder, model_on_volume
from seatrial.runtimes.kubernetes_objects import (
    INSTANCE,
    VOLUME,
    claim_object,
    from_secret,
    literal,
    pod_spec,
    secret_object,
    spec_of,
)
from seatrial.runtimes.kubernetes_pods import is_mounting, newest_pod, why_pod_waits
from seatrial.spec.lane_paths import PATH_STARTS
from seatrial.spec.release import Release
from seatrial.spec.shape import LaneSpec

PLACE_TIMEOUT_S = 180  # for a volume to be made, and the pod to get a node
POLL_S = (0.3, 5.0)


@dataclass(frozen=True)
class VolumeModel:
    lane: LaneSpec = field(compare=False)
    source: str  # a repository, or its path on this machine once fetched
    revision: str | None
    place: PurePosixPath | None  # on the volume. None: in the hub's layout, which an engine looks up by name

    @property
    def receipt(self) -> PurePosixPath:
        return VOLUME / "receipts" / content_hash(str(self.place or [self.source, self.revision]))

    @property
    def ref(self) -> str:
        """The file that gives the commit of a revision, for an engine that is offline."""
        folder = _on_volume(hub.snapshot_folder(self.source, "").parent)
        return "" if self.place else str(folder / "refs" / (self.revision or "main"))

    def hub_files(self) -> dict[str, tuple[str, int]]:
        """Return each file to download, with its place and its size. None at all, if it must be copied in."""
        with suppress(CouldNotRun):  # the volume or this machine's cache may have it
            if not (self.place and self.lane.is_local):
                repository = look_up(self.lane.model if self.place else self.source, self.revision)
                return {name: (str(place), repository.sizes[name]) for name, place in self._places(repository).items()}
        return {}

    def _places(self, repository: HubRepository) -> dict[str, PurePosixPath]:
        names = list(repository.sizes)
        if self.place is None:
            folder = _on_volume(hub.snapshot_folder(self.source, "@COMMIT@"))
            return {
                name: folder / name for name in hub.checkpoint_files(names, consolidated=loads_consolidated(self.lane))
            }
        if not any(name.endswith(".gguf") for name in names):
            return {}
        first, *rest = hub.gguf_files(self.lane.model, names, self.lane.quantization, self.lane.gguf_file)
        return {first: self.place} | {part: self.place.with_name(PurePosixPath(part).name) for part in rest}

    def fetch_here(self) -> tuple[dict[PurePosixPath, Path | str], str]:
        """Return each place on the volume with its file or its text, and the model's origin."""
        if self.place is None:
            folder = hub.fetch_snapshot(self.source, self.revision, consolidated=loads_consolidated(self.lane))
            files = {_on_volume(path): path for path in folder.rglob("*") if path.is_file()}
            return {**files, PurePosixPath(self.ref): folder.name}, f"{self.source}@{folder.name}"
        if self.lane.is_local and not self._is_as_rendered():
            raise BadInput(f"{self.lane.model} is not on the volume, and is missing or has changed on this machine.")
        origin, model = ENGINES[self.lane.engine].fetch_model(self.lane, self.source)[0], Path(self.source)
        found = sorted(filter(Path.is_file, model.rglob("*"))) if model.is_dir() else hub.gguf_parts(model)
        return {self.place.parent / path.relative_to(model.parent): path for path in found}, origin

    def _is_as_rendered(self) -> bool:
        model, fingerprint = self.lane.model, file_fingerprint(Path(self.lane.model))
        here = ENGINES[self.lane.engine].model_path(self.lane, fingerprint)
        return Path(model).exists() and model_on_volume(self.lane, here, fingerprint) == str(self.place)


def volume_models(release: Release) -> dict[str, list[VolumeModel]]:
    """Return each lane's model, and then those that its flags name."""
    found = {}
    for name in release.lanes:
        lane, model = release.shape.lanes[name], release.models[name]
        own = (PurePosixPath(word) for word in release.services[name].arguments if word.startswith(f"{VOLUME}/"))
        found[name] = [VolumeModel(lane, model, lane.revision, next(own) if model.startswith("/") else None)]
        others = ENGINES[lane.engine].companions(lane)
        found[name] += [VolumeModel(lane, *other, None) for other in others if not other[0].startswith(PATH_STARTS)]
    return found


def fetch_job(cluster: ClusterTarget, release: Release, models: list[VolumeModel]) -> Manifest:
    endpoint, image = os.environ.get("HF_ENDPOINT", "https://huggingface.co"), release.shape.gateway.base_image
    order: dict[str, Any] = {"packages": GATEWAY_PACKAGES.split(), "packages_folder": gateway_packages_folder(image)}
    order["models"] = [
        {"repo": model.lane.model if model.place else model.source, "revision": model.revision or "main"}
        | {"endpoint": endpoint.rstrip("/"), "receipt": str(model.receipt), "ref": model.ref}
        | {"files": {} if spec_of(release).upload_models else model.hub_files()}
        for model in models
    ]
    name, command = f"{cluster.name}-fetch-{release.hash}", _filler("fill", json.dumps(order))
    filler: Manifest = {
        "name": "fetch",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": [*map(literal, command)],
    }
    filler["env"] = [from_secret(token_secret_name(cluster), "HF_TOKEN", is_required=False)]
    pod = pod_spec(cluster, release, [filler], is_writer=True) | {"restartPolicy": "Never"}
    pod["terminationGracePeriodSeconds"] = 0
    pod["initContainers"] = [  # so that an image which cannot be pulled shows now
        {"name": f"pull-{at}", "image": own, "imagePullPolicy": "IfNotPresent", "command": ["sh", "-c", ":"]}
        for at, own in enumerate(dict.fromkeys(release.services[lane].image for lane in release.lanes))
    ]
    labels = cluster.labels | {ROLE: "fetch", INSTANCE: name}
    spec = {
        "backoffLimit": 0,
        "ttlSecondsAfterFinished": 3600,
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    job = cluster.manifest("Job", name, "fetch", spec=spec)
    job["metadata"]["labels"] = labels
    return job


def fetch_to_volume(release: Release) -> dict[str, list[str]]:
    """Return the origin of each lane's models."""
    cluster, by_lane = require_attached(), volume_models(release)
    models = list(dict.fromkeys(model for own in by_lane.values() for model in own))
    _require_claim(cluster, release)
    job, token = fetch_job(cluster, release, models), token_secret_name(cluster)
    own = (f"{ROLE}=fetch", f"{INSTANCE}={job['metadata']['name']}")
    cluster.delete("jobs", *own)  # that of a run which died
    try:
        cluster.apply(secret_object(cluster, token, "fetch", {"HF_TOKEN": hub_token() or ""}), job)
        origins = dict(zip(models, _follow(cluster, own, models), strict=True))
    finally:
        with suppress(SeatrialError):
            cluster.delete("jobs,secrets", f"{ROLE}=fetch", f"{INSTANCE} in ({job['metadata']['name']},{token})")
    return {lane: [origins[model] for model in own] for lane, own in by_lane.items()}


def _require_claim(cluster: ClusterTarget, release: Release) -> None:
    spec = spec_of(release)
    if not (found := cluster.kubectl("get", "pvc", spec.claim_name, "--ignore-not-found", "--output=json")):
        if spec.claim:
            raise BadInput(f"{release.source}: kubernetes.claim: {cluster.namespace} has no claim {spec.claim!r}.")
        cluster.apply(claim_object(cluster, spec))
        return
    claim = json.loads(found)["spec"]
    if spec.access_mode == "ReadWriteMany" and spec.access_mode not in claim["accessModes"]:
        problem = f"the claim {spec.claim_name} is {claim['accessModes'][0]}, and that cannot change"
        raise BadInput(f"{release.source}: kubernetes.access_mode: {problem}. Name another in kubernetes.claim.")
    made = (claim["resources"]["requests"]["storage"], spec.storage_class and claim.get("storageClassName"))
    if not spec.claim and made != (spec.storage, spec.storage_class):
        say(f"Warning: `storage` and `storage_class` are for a new claim, and {spec.claim_name} stays at {made[0]}.")


def token_secret_name(cluster: ClusterTarget) -> str:
    return f"{cluster.name}-fetch"


def _follow(cluster: ClusterTarget, selectors: tuple[str, ...], models: list[VolumeModel]) -> list[str]:
    began, copied = time.monotonic(), set[str]()
    with Elapsed("fetching onto the volume"):
        while True:
            pod, waited_s = newest_pod(cluster.find("pods", *selectors)), time.monotonic() - began
            why = why_pod_waits(pod) if pod else "it has no pod. The namespace's quota or policy may refuse one"
            if why and (waited_s > PLACE_TIMEOUT_S or (pod and pod["spec"].get("nodeName"))):
                raise CouldNotRun(f"The Job that fetches the models cannot start: {why}")
            if pod and is_mounting(pod) and waited_s > PLACE_TIMEOUT_S:
                why = f"its volume was not mounted in {PLACE_TIMEOUT_S} s. `kubectl get events` says why."
                raise CouldNotRun(f"The Job that fetches the models cannot start: {why}")
            phase, last = pod["status"]["phase"] if pod else "Pending", ""
            with suppress(KubectlFailed):
                if pod and phase != "Pending":
                    last = cluster.kubectl("logs", pod["metadata"]["name"], "--container=fetch", "--tail=1").strip()
            if last.startswith(volume_filler.FETCHED):
                return list(json.loads(last.removeprefix(volume_filler.FETCHED)))
            if phase == "Failed":
                raise CouldNotRun(last or "The Job that fetches the models failed. Each lane's image needs `sh`.")
            if pod and last.startswith(volume_filler.WAITING) and last not in copied:
                _copy_in(cluster, pod["metadata"]["name"], models[int(last.removeprefix(volume_filler.WAITING))])
                copied.add(last)
            time.sleep(min(max(waited_s / 20, POLL_S[0]), POLL_S[1]))


def _copy_in(cluster: ClusterTarget, pod: str, model: VolumeModel) -> None:
    files, origin = model.fetch_here()
    say(f"Copying {model.lane.model_id if model.place else model.source} onto the volume, once.")
    put = ("exec", "--stdin", pod, "--container=fetch", "--")
    for place, content in (files | {model.receipt: origin}).items():
        if isinstance(content, str):
            cluster.kubectl(*put, *_filler("put", str(place), _sha256(content)), feed=content)
        else:
            with content.open("rb") as file:
                cluster.kubectl(*put, *_filler("put", str(place), file_hash(content)), stdin=file, timeout_s=None)


def _filler(*arguments: str) -> list[str]:
    return ["python3", "-c", Path(volume_filler.__file__).read_text(), *arguments]


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _on_volume(path: Path) -> PurePosixPath:
    return VOLUME / path.relative_to(paths.cache())
