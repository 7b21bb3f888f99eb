"""A namespace of a Kubernetes cluster, reached through the user's kubectl, and which one this home is attached to.

Every call names its context and its namespace, and changes only objects that have this deployment's labels.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from subprocess import PIPE
from typing import Any

from seatrial.base import paths, runner
from seatrial.base.errors import BadInput, CouldNotRun, NeedsPerson
from seatrial.base.files import write_json

Manifest = dict[str, Any]
ROLE = "seatrial/role"  # what an object is for: service, file, routes, fetch, state, release, lock or volume
API_VERSIONS = {"Deployment": "apps/v1", "Job": "batch/v1"}
API_VERSIONS |= {"Lease": "coordination.k8s.io/v1", "NetworkPolicy": "networking.k8s.io/v1"}

before_change: list[Callable[[], None]] = []  # each raises if this process may no longer change the cluster
_in_use: dict[Path, "ClusterTarget | None"] = {}  # by home: what `use` chose, which overrides `remembered`
_ours: set[tuple["ClusterTarget", str, str]] = set()  # objects that this process has written


class KubectlFailed(CouldNotRun):
    pass


@dataclass(frozen=True)
class ClusterTarget:
    context: str
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.name} in the namespace {self.namespace} of the context {self.context}"

    @property
    def labels(self) -> dict[str, str]:
        return {"app.kubernetes.io/managed-by": "seatrial", "app.kubernetes.io/instance": self.name}

    @property
    def gateway(self) -> str:
        """The name of the gateway's Deployment and Service."""
        return f"{self.name}-gateway"

    @property
    def gateway_host(self) -> str:
        return f"{self.gateway}.{self.namespace}.svc"

    def argv(self, *words: str) -> list[str]:
        return ["kubectl", f"--context={self.context}", f"--namespace={self.namespace}", *words]

    def kubectl(self, *words: str, timeout_s: float | None = 60, **options: Any) -> str:
        done = runner.outcome(self.argv(*words), timeout_s=timeout_s, stderr=PIPE, **options)
        if done.returncode:
            cause = (done.stderr.strip() or f"it exited {done.returncode}").splitlines()[-1]
            raise KubectlFailed(f"`kubectl {words[0]}` failed in the context {self.context}: {cause:.500}")
        return done.stdout

    def has_namespace(self) -> bool:
        try:
            return bool(self.kubectl("get", "namespace", self.namespace, "--ignore-not-found", "--output=name"))
        except KubectlFailed as error:
            if "(Forbidden)" in str(error):  # rights within the namespace are enough
                return True
            raise

    def manifest(self, kind: str, name: str, role: str, **parts: Any) -> Manifest:
        metadata = {"name": name, "namespace": self.namespace, "labels": self.labels | {ROLE: role}}
        return {"apiVersion": API_VERSIONS.get(kind, "v1"), "kind": kind, "metadata": metadata, **parts}

    def get(self, kind: str, name: str) -> Manifest | None:
        """Return the object, if it exists. Raise if it is not this deployment's."""
        text = self.kubectl("get", kind, name, "--ignore-not-found", "--output=json")
        return self._require_ours(json.loads(text)) if text.strip() else None

    def find(self, kinds: str, *selectors: str) -> list[Manifest]:
        return list(json.loads(self.kubectl("get", kinds, self._selector(selectors), "--output=json"))["items"])

    def apply(self, *manifests: Manifest) -> None:
        """Create or update these objects. A client-side apply would copy a Secret into an annotation."""
        names = {(self, manifest["kind"], manifest["metadata"]["name"]) for manifest in manifests}
        if new := sorted(f"{kind}/{name}" for _, kind, name in names - _ours):
            found = json.loads(self.kubectl("get", *new, "--ignore-not-found", "--output=json") or '{"items": []}')
            for existing in found.get("items", [found]):
                self._require_ours(existing)
        _require_lock()
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
        self.kubectl("apply", "--server-side", "--force-conflicts", "--field-manager=seatrial", "-f", "-", feed=listed)
        _ours.update(names)

    def delete(self, kinds: str, *selectors: str) -> None:
        """Delete the matching objects, and wait until they and their pods are gone."""
        _require_lock()
        cascade = "foreground" if kinds in ("deployments", "jobs") else "background"
        self.kubectl("delete", kinds, self._selector(selectors), f"--cascade={cascade}", timeout_s=600)

    def _selector(self, more: Sequence[str]) -> str:
        return "--selector=" + ",".join([*(f"{key}={value}" for key, value in self.labels.items()), *more])

    def _require_ours(self, found: Manifest) -> Manifest:
        if not self.labels.items() <= found["metadata"].get("labels", {}).items():
            what = f"The {found['kind']} {found['metadata']['name']} in {self.namespace}"
            raise BadInput(f"{what} is not Seatrial's, and is left alone. Set another kubernetes.name.")
        return found


def attached() -> ClusterTarget | None:
    """Return the cluster that this home's commands act on, or None if they act on this box."""
    return _in_use[paths.home()] if paths.home() in _in_use else remembered()


def require_attached() -> ClusterTarget:
    if cluster := attached():
        return cluster
    raise BadInput("This home is not attached to a cluster. Run `seatrial attach --shape FILE`.")


def require_box(what: str) -> None:
    if cluster := attached():
        raise BadInput(f"{what} is not supported on Kubernetes, and this home is attached to {cluster}.")


def use(cluster: ClusterTarget | None) -> None:
    """Act on this cluster, or on the box, for the rest of this process."""
    _in_use[paths.home()] = cluster


def remembered() -> ClusterTarget | None:
    try:
        stored = json.loads(_file().read_bytes())
        return ClusterTarget(stored["context"], stored["namespace"], stored["name"])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, LookupError, TypeError):
        raise NeedsPerson(f"{_file()} is damaged. Delete it, and run `seatrial attach` again.") from None


def remember(cluster: ClusterTarget | None) -> None:
    _in_use.pop(paths.home(), None)
    if cluster:
        write_json(_file(), {"version": 1, **asdict(cluster)})
    else:
        _file().unlink(missing_ok=True)


def _require_lock() -> None:
    for check in before_change:
        check()


def _file() -> Path:
    return paths.home() / "cluster.json"
