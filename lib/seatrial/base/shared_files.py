"""The state and the routes, which every operator must see alike: files on a box, and ConfigMaps in a cluster."""

import errno
from collections.abc import Callable
from pathlib import Path

from seatrial.base.cluster import ROLE, ClusterTarget, Manifest, attached
from seatrial.base.files import write_whole


def read_shared(path: Path) -> bytes:
    """Raise FileNotFoundError if there is none."""
    if (cluster := attached()) is None:
        return path.read_bytes()
    if (found := cluster.get("configmap", config_map_name(cluster, path))) is None:
        raise FileNotFoundError(errno.ENOENT, "No such ConfigMap", config_map_name(cluster, path))
    return str(found.get("data", {}).get(path.name, "")).encode()


def write_shared(path: Path, content: bytes, on_box: Callable[[Path, bytes], None] = write_whole) -> None:
    if cluster := attached():
        cluster.apply(config_map_of(cluster, path, content))
    else:
        on_box(path, content)


def delete_shared(path: Path) -> None:
    if cluster := attached():
        cluster.delete("configmaps", f"{ROLE}={path.stem}")
    else:
        path.unlink(missing_ok=True)


def where_shared(path: Path) -> str:
    return f"The ConfigMap {config_map_name(cluster, path)}" if (cluster := attached()) else str(path)


def config_map_name(cluster: ClusterTarget, path: Path) -> str:
    return f"{cluster.name}-{path.stem}"


def config_map_of(cluster: ClusterTarget, path: Path, content: bytes) -> Manifest:
    return cluster.manifest("ConfigMap", config_map_name(cluster, path), path.stem, data={path.name: content.decode()})
