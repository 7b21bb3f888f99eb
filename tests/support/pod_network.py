"""Pods as RunPod's docs describe them, each in namespaces of its own. They need root.

A pod's default route is on an address that no other pod reaches. Its private network is a second interface, attached
once it has started. Nothing leads out of them, to this machine's network or any other.
"""

import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.networks import new_network

# The first process of a pod: it gives the pod its names, and ends the pod with all in it when stdin closes.
FIRST = 'mount --bind "$0" /etc/hosts; ip link set lo up; echo; cat'
DEFAULT_ROUTE = "ip link add eth0 type veth peer name nowhere; ip addr add 172.31.{number}.2/24 dev eth0; "
DEFAULT_ROUTE += "ip link set eth0 up; ip link set nowhere up; ip route add default via 172.31.{number}.1"


class PodNetwork:
    def __init__(self, folder, switch, stack):
        self.folder, self.switch, self.stack, self.holders = folder, switch, stack, {}
        self.hosts = folder / "hosts"
        self.hosts.write_text("127.0.0.1 localhost\n")
        shell(switch, "ip link add private type bridge; ip link set private up")

    def start(self, pod_id):
        """Make a pod with nothing running in it, and no private network yet."""
        spaces = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = self.stack.enter_context(subprocess.Popen([*spaces, "sh", "-ec", FIRST, self.hosts], **pipes))
        assert holder.stdout.readline()
        self.holders[pod_id] = holder
        shell(holder.pid, DEFAULT_ROUTE.format(number=len(self.holders)))
        # Without this file, Ray asks the clouds' metadata addresses where it is, even with usage statistics off.
        (self.folder / pod_id).mkdir()
        (self.folder / pod_id / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")

    def attach(self, pod_id, address):
        with self.hosts.open("a") as hosts:
            hosts.write(f"{address} {pod_id}.runpod.internal\n")
        pid = self.holders[pod_id].pid
        shell(self.switch, f"ip link add {pod_id} type veth peer name podnet netns {pid}")
        shell(self.switch, f"ip link set {pod_id} master private up")
        shell(pid, f"ip addr add {address}/16 dev podnet; ip link set podnet up")

    def inside(self, pod_id, env):
        """Return the words that run a command in the pod, with only these variables."""
        spaces = Path(f"/proc/{self.holders[pod_id].pid}/ns")
        entered = [
            f"--net={spaces}/net",
            f"--mount={spaces}/mnt",
            f"--pid={spaces}/pid_for_children",
            f"--wd={Path.cwd()}",
        ]
        own = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "HOME": self.folder / pod_id}
        own |= {"RAY_TMPDIR": self.folder / pod_id, "RAY_USAGE_STATS_ENABLED": 0}
        own |= {"RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": 100 * 2**20}
        return ["nsenter", *entered, "env", "-i", *(f"{name}={value}" for name, value in (own | env).items())]

    def run(self, pod_id, argv, env):
        with (self.folder / f"{pod_id}.log").open("ab") as log:
            process = subprocess.Popen([*self.inside(pod_id, env), *argv], stdout=log, stderr=log)
        self.stack.callback(lambda: (self.end(pod_id), process.wait()))

    def end(self, pod_id):
        self.holders[pod_id].stdin.close()
        self.holders[pod_id].wait()


def shell(pid, script):
    subprocess.run(["nsenter", f"--net=/proc/{pid}/ns/net", "sh", "-ec", script], check=True)


@contextmanager
def pod_network(folder):
    with new_network() as switch, ExitStack() as stack:
        yield PodNetwork(folder, switch, stack)
