"""A real Kubernetes of one node, with no route out. Inside `cluster()`, the calling thread is on the node's network."""

import hashlib
import io
import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil

from seatrial.base import conda_forge, paths
from seatrial.engines import llamacpp_programs
from tests.support import cluster_node
from tests.support.box import IMAGE, ScratchBox, unavailable
from tests.support.image import VARIABLES, write_root
from tests.support.networks import on_network_of
from tests.support.servers import wait_until

PACKAGES = ("kubernetes-server ==1.34.3", "kubernetes-client ==1.34.3", "coredns ==1.8.4", "etcd")
DEBIAN_PACKAGES = "containerd containernetworking-plugins nftables iproute2 openssl"
ROLE = Path(__file__).parents[2] / "examples" / "kubernetes-role.yaml"


class Node:
    def __init__(self, folder):
        self.folder = folder

    def kubectl(self, *words, given=None):
        """As the cluster's administrator. Seatrial itself gets only the example's Role."""
        argv = ["kubectl", "--context=admin", *map(str, words)]
        done = subprocess.run(argv, input=given and json.dumps(given), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def pretend_gpus(self, count):
        status = json.dumps({"status": {"capacity": {"nvidia.com/gpu": str(count)}}})
        self.kubectl("patch", "node", "node", "--subresource=status", "--type=merge", "--patch", status)
        allocatable = r"--output=jsonpath={.status.allocatable.nvidia\.com/gpu}"
        wait_until(lambda: self.kubectl("get", "node", "node", allocatable) == str(count))

    def new_namespace(self, name):
        """With a volume for its first claim, as a storage class would make one."""
        self.kubectl("create", "namespace", name)
        self.kubectl("apply", "--namespace", name, "-f", ROLE)
        self.kubectl("create", "rolebinding", "operator", "--namespace", name, "--role=seatrial", "--user=operator")
        spec = {"capacity": {"storage": "200Gi"}, "accessModes": ["ReadWriteOnce"]}
        spec["hostPath"] = {"path": str(self.folder / "volumes" / name), "type": "DirectoryOrCreate"}
        spec["claimRef"] = {"namespace": name, "name": "seatrial-models"}
        volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}
        self.kubectl("create", "-f", "-", given=volume)


class ClusterBox(ScratchBox):
    """Its `url` is the gateway's Service, as a client in the cluster reaches it."""

    def __init__(self, folder, node, namespace):
        super().__init__(folder, "kubernetes")
        self.node, self.namespace, self.watch = node, namespace, None
        node.new_namespace(namespace)

    @property
    def url(self):
        return f"http://{self.get('service', 'seatrial-gateway')['spec']['clusterIP']}:{self.port}"

    @url.setter
    def url(self, _):
        pass

    def shape(self, lanes=None, name="scratch", **keys):
        table = {"context": "operator", "namespace": self.namespace, **keys.pop("kubernetes", {})}
        return super().shape(lanes, name, kubernetes=table, **keys)

    def llamacpp_keys(self):
        return {"image": IMAGE, "command": ["/engine/bin/llama-server"]}

    def kubectl(self, *words, given=None):
        return self.node.kubectl("--namespace", self.namespace, *words, given=given)

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--output=json"))

    def names(self, kinds):
        return sorted(f"{found['kind']} {found['metadata']['name']}" for found in self.get(kinds)["items"])


@contextmanager
def cluster():
    missing = [name for name in ("containerd", "nft", "ip", "openssl", "/usr/lib/cni/bridge") if not shutil.which(name)]
    if os.geteuid() or missing:
        unavailable(f"a cluster needs root, and Debian's {DEBIAN_PACKAGES}")
    path = os.pathsep.join([*(str(_installed(package) / "bin") for package in PACKAGES), os.environ["PATH"]])
    with ExitStack() as stack:
        folder, cgroup = Path(stack.enter_context(tempfile.TemporaryDirectory())), f"seatrial-tests-{os.getpid()}"
        _write_images(folder)
        stack.enter_context(_cgroups(cgroup))
        stack.enter_context(patch.dict(os.environ, PATH=path, KUBECONFIG=f"{folder}/kubeconfig"))
        os.environ["KUBECACHEDIR"] = f"{folder}/kubectl"
        apart = ["unshare", "--net", "--mount", "--pid", "--uts", "--fork", "--mount-proc", "--kill-child"]
        argv = [*apart, sys.executable, cluster_node.__file__, folder, cgroup]
        node = stack.enter_context(subprocess.Popen(argv, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL))
        wait_until(lambda: node.poll() is not None or (folder / "ready").exists(), 300)
        assert node.poll() is None, "the node did not start"
        stack.enter_context(on_network_of(node.pid))
        yield Node(folder)


def _installed(package):
    folder = paths.cache() / "test-cluster" / package.replace(" ==", "-")
    if not (folder / "ready").exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        conda_forge.install(package, folder)
        (folder / "ready").touch()
    return folder


def _write_images(folder):
    """The tests' image with llama.cpp added, and the same files as each pod's first container."""
    write_root(layer := folder / "layer.tar")
    with tarfile.open(layer, "a") as tar:
        tar.add(llamacpp_programs.install(), "engine")
    root = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer.read_bytes()).hexdigest()}"]}
    image = {"os": "linux", "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()], "rootfs": root}
    files = {"0.json": image | {"config": {"Env": VARIABLES}}}
    files["1.json"] = image | {"config": {"Env": VARIABLES, "Cmd": ["python3", "-Sc", "import signal; signal.pause()"]}}
    tags = enumerate((IMAGE, cluster_node.PAUSE_IMAGE))
    files["manifest.json"] = [{"Config": f"{at}.json", "RepoTags": [tag], "Layers": [layer.name]} for at, tag in tags]
    with tarfile.open(folder / "images.tar", "w") as tar:
        tar.add(layer, layer.name)
        for name, value in files.items():
            entry, content = tarfile.TarInfo(name), json.dumps(value).encode()
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))


@contextmanager
def _cgroups(name):
    mounts = psutil.disk_partitions(all=True)
    own = [Path(mount.mountpoint, name) for mount in mounts if mount.fstype.startswith("cgroup")]
    for folder in own:
        folder.mkdir()
        for setting in folder.glob("cpuset.[cm][pe][um]s"):  # a new one has no CPU and no memory
            setting.write_text((folder.parent / setting.name).read_text())
    try:
        yield
    finally:
        for folder in own:
            wait_until(lambda folder=folder: _is_removed(folder))


def _is_removed(cgroup):
    with suppress(OSError):
        for folder, _, _ in os.walk(cgroup, topdown=False):
            Path(folder).rmdir()
    return not cgroup.exists()
