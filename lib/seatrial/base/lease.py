"""The lock of a cluster: a Lease that its holder keeps renewing. Its resourceVersion lets only one run take it."""

import json
import os
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from pathlib import Path

import psutil

from seatrial.base import paths
from seatrial.base.cluster import ClusterTarget, KubectlFailed, Manifest, before_change
from seatrial.base.errors import CouldNotRun

LEASE_S = 30
RENEW_S = 5
HOLDER = "seatrial/holder"


class LeaseTaken(CouldNotRun):
    pass


def lease_holder(cluster: ClusterTarget) -> str | None:
    """Return the description of the run that holds the lease, or None if it is free."""
    lease = cluster.get("lease", f"{cluster.name}-lock")
    return lease["metadata"].get("annotations", {}).get(HOLDER, "") if lease and _is_held(lease) else None


@contextmanager
def leased(cluster: ClusterTarget, holder: str) -> Iterator[None]:
    """Hold the lease in the block. If it is lost, as when a laptop sleeps, each later change raises LeaseTaken."""
    lease, ended = _Lease(cluster, holder), threading.Event()
    lease.renew()

    def keep_renewing() -> None:
        while not ended.wait(RENEW_S):
            with suppress(CouldNotRun):
                lease.renew()

    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    before_change.append(lease.confirm)
    try:
        yield
    finally:
        before_change.remove(lease.confirm)
        ended.set()
        renewer.join()
        with suppress(CouldNotRun):  # then the lease expires by itself
            lease.renew(is_last=True)


class _Lease:
    def __init__(self, cluster: ClusterTarget, holder: str) -> None:
        self._cluster, self._holder, self._lock = cluster, holder, threading.Lock()
        self._identity = f"{_machine()} {os.getpid()} {secrets.token_hex(4)}"
        self._renewed_at = 0.0  # by the wall clock, which counts a sleep

    def confirm(self) -> None:
        if not 0 <= time.time() - self._renewed_at < 2 * RENEW_S:
            self.renew()

    def renew(self, *, is_last: bool = False) -> None:
        cluster, name = self._cluster, f"{self._cluster.name}-lock"
        with self._lock:
            began, found = time.time(), cluster.get("lease", name)
            is_ours = found and found["spec"].get("holderIdentity") == self._identity
            if self._renewed_at and not is_ours:
                self._renewed_at = 1  # long ago, so that `confirm` fails from now on
                raise LeaseTaken("This run has lost the cluster's lock to another, and changes nothing more.")
            if found and not is_ours and _is_held(found):
                raise LeaseTaken("Another run has the cluster's lock.")
            now = datetime.now(timezone.utc).isoformat(timespec="microseconds").replace("+00:00", "Z")
            spec = {"holderIdentity": self._identity, "leaseDurationSeconds": LEASE_S, "renewTime": now}
            lease = cluster.manifest("Lease", name, "lock", spec={} if is_last else spec)
            lease["metadata"] |= {"annotations": {HOLDER: self._holder}}
            lease["metadata"] |= {"resourceVersion": found["metadata"]["resourceVersion"]} if found else {}
            try:
                cluster.kubectl("replace" if found else "create", "-f", "-", feed=json.dumps(lease))
            except KubectlFailed as error:
                if "(Conflict)" in str(error) or "(AlreadyExists)" in str(error):
                    raise LeaseTaken("Another run has just taken the cluster's lock.") from None
                raise
            self._renewed_at = began


def _is_held(lease: Manifest) -> bool:
    """Tell whether the lease has a holder. It is free once it expires, or once a holder on this machine has died."""
    spec = lease.get("spec", {})
    if len(identity := spec.get("holderIdentity", "").rsplit(" ", 2)) != 3:
        return False
    if identity[0] == _machine():
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(int(identity[1])).status() != psutil.STATUS_ZOMBIE and not _has_run_out(spec)
        return False
    return not _has_run_out(spec)


def _has_run_out(spec: Manifest) -> bool:
    return bool(time.time() - datetime.fromisoformat(spec["renewTime"].replace("Z", "+00:00")).timestamp() > LEASE_S)


def _machine() -> str:
    return f"{paths.BOOT_ID.read_text().strip()}/{Path('/proc/self/ns/pid').stat().st_ino}"
