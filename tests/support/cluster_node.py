"""The first process of the tests' Kubernetes node, in namespaces of its own. When its stdin closes, all of it ends.

python cluster_node.py FOLDER CGROUP
"""

import json
import os
import resource
import secrets
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

NODE, PODS, SERVICES, API_ADDRESS = "10.91.0.1", "10.91.0.0/24", "10.92.0.0/24", "10.92.0.1"
PAUSE_IMAGE = "docker.io/library/seatrial-test-pause:1"
# A kubelet sets these for the whole machine, unless it finds them so. It is shown files that are.
KERNEL_SETTINGS = {"vm/overcommit_memory": 1, "vm/panic_on_oom": 0, "kernel/panic": 10, "kernel/panic_on_oops": 1}
KERNEL_SETTINGS |= {"kernel/keys/root_maxkeys": 1_000_000, "kernel/keys/root_maxbytes": 25_000_000}


def run(line):
    subprocess.run(line.split(), check=True, stdin=subprocess.DEVNULL)


def start(line):
    with Path("logs", f"{line.split()[0]}.log").open("w") as log:
        subprocess.Popen(line.split(), stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def until_it_works(line):
    while subprocess.run(line.split(), capture_output=True).returncode:
        time.sleep(0.3)


def isolate():
    run("hostname node")
    run("mount -t tmpfs tmpfs /run")
    for folder in ("/var/lib", "/var/log"):
        (own := Path(folder[1:])).mkdir(parents=True)
        run(f"mount --bind {own} {folder}")
    run("mount --make-rshared /")  # within this namespace: unshare has cut it off from the machine's
    files = {f"/proc/sys/{name}": value for name, value in KERNEL_SETTINGS.items()}
    for number, (target, value) in enumerate((files | {"/etc/hosts": "127.0.0.1 localhost node"}).items()):
        Path(f"shown-{number}").write_text(f"{value}\n")
        run(f"mount --bind shown-{number} {target}")
    run("ip link set lo up")
    run("ip link add pods address 02:00:0a:5b:00:01 up type bridge")
    run(f"ip address add {NODE}/24 dev pods")
    run(f"ip route add {SERVICES} dev pods")  # and no route leads out
    for name in ("ipv4/ip_forward", "bridge/bridge-nf-call-iptables"):
        Path("/proc/sys/net", name).write_text("1")


def write_settings(here, cgroup):
    run(
        "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -keyout key.pem -out cert.pem -subj /CN=tests "
        f"-addext subjectAltName=IP:{NODE},IP:{API_ADDRESS}"
    )
    tokens = {"admin": secrets.token_hex(16), "operator": secrets.token_hex(16)}
    Path("tokens.csv").write_text(f"{tokens['admin']},admin,1,system:masters\n{tokens['operator']},operator,2\n")
    server = {"server": f"https://{NODE}:6443", "certificate-authority": f"{here}/cert.pem"}
    config = {"apiVersion": "v1", "kind": "Config", "clusters": [{"name": "tests", "cluster": server}]}
    config["users"] = [{"name": name, "user": {"token": token}} for name, token in tokens.items()]
    config["contexts"] = [{"name": name, "context": {"cluster": "tests", "user": name}} for name in tokens]
    Path("admin.json").write_text(json.dumps(config | {"current-context": "admin"}))
    Path("kubeconfig").write_text(json.dumps(config))  # with no current context, so a call that names none fails
    Path("containerd.toml").write_text(
        f'version = 2\nroot = "{here}/containerd"\ndisabled_plugins = ["io.containerd.internal.v1.opt"]\n'
        f'[plugins."io.containerd.grpc.v1.cri"]\nsandbox_image = "{PAUSE_IMAGE}"\nrestrict_oom_score_adj = true\n'
        "disable_apparmor = true\ndisable_hugetlb_controller = true\n"
        f'cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{here}/cni" }}\n'
    )
    addresses = {"type": "host-local", "ranges": [[{"subnet": PODS, "gateway": NODE}]], "routes": [{"dst": SERVICES}]}
    bridge = {"type": "bridge", "bridge": "pods", "isGateway": True, "ipam": addresses}
    Path("cni/pods.conflist").write_text(json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}))
    kubelet = {"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "address": "127.0.0.1"}
    kubelet |= {"authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}}}
    kubelet |= {"authorization": {"mode": "AlwaysAllow"}, "cgroupRoot": f"/{cgroup}", "failSwapOn": False}
    kubelet |= {"oomScoreAdj": 0, "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1]}
    kubelet |= {"makeIPTablesUtilChains": False, "volumePluginDir": f"{here}/plugins", "resolvConf": ""}
    kubelet |= {"clusterDNS": [NODE], "clusterDomain": "cluster.local", "imageGCHighThresholdPercent": 100}
    Path("kubelet.json").write_text(json.dumps(kubelet | {"evictionHard": {"memory.available": "100Mi"}}))
    names = "kubernetes cluster.local {\nkubeconfig admin.json admin\n}"
    Path("Corefile").write_text(f"cluster.local {{\nbind {NODE}\n{names}\n}}\n")


def start_node(here):
    start("etcd --data-dir etcd --unsafe-no-fsync")
    start("containerd --config containerd.toml")
    start(
        f"kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address {NODE} --advertise-address {NODE} "
        "--tls-cert-file cert.pem --tls-private-key-file key.pem --token-auth-file tokens.csv "
        "--authorization-mode RBAC --service-account-issuer tests --service-account-key-file key.pem "
        f"--service-account-signing-key-file key.pem --service-cluster-ip-range {SERVICES} "
        "--kubelet-preferred-address-types Hostname"
    )
    until_it_works("ctr version")
    run("ctr --namespace k8s.io images import images.tar")
    until_it_works("kubectl --kubeconfig admin.json get --raw /readyz")
    alone = "--kubeconfig admin.json --leader-elect=false --secure-port 0"
    start(f"kube-controller-manager {alone} --root-ca-file cert.pem --flex-volume-plugin-dir {here}/plugins")
    start(f"kube-scheduler {alone}")
    start(f"kubelet --config kubelet.json --kubeconfig admin.json --node-ip {NODE}")
    start("coredns")
    until_it_works("kubectl --kubeconfig admin.json wait --for condition=Ready node/node --timeout 5s")
    start(
        f"kube-proxy --kubeconfig admin.json --proxy-mode nftables --cluster-cidr {PODS} --oom-score-adj 0 "
        "--conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0"
    )


def main():
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
    here, cgroup = Path(sys.argv[1]), sys.argv[2]
    os.chdir(here)
    for folder in ("logs", "cni"):
        Path(folder).mkdir()
    isolate()
    write_settings(here, cgroup)
    start_node(here)
    Path("ready").touch()
    while True:
        with suppress(ChildProcessError):
            os.wait()  # every orphan of the node comes to this process


if __name__ == "__main__":
    main()
