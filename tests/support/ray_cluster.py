"""A real Ray cluster of two nodes on loopback. It prints its address, and kills its second node on a line of input."""

import sys
from contextlib import suppress

import psutil
from ray.cluster_utils import Cluster

node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80 * 2**20, "node_ip_address": "127.0.0.1"}
quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_failure_threshold": 5}
cluster = Cluster(True, head_node_args=node | {"include_dashboard": False, "_system_config": quick})
try:
    second = cluster.add_node(**node)
    print("address", cluster.address, flush=True)
    for _ in sys.stdin:
        raylet = psutil.Process(second.all_processes["raylet"][0].process.pid)
        for process in [raylet, *raylet.children(recursive=True)]:  # as a power cut would
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        for process in raylet.children(recursive=True):
            process.kill()
        cluster.remove_node(second, allow_graceful=False)
        print("killed", flush=True)
finally:
    cluster.shutdown()
