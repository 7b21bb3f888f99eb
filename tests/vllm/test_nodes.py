"""SmolLM2 over three nodes of real vLLM, behind real sshd. Its three KV heads divide by three, and not by two."""

import json

import psutil

from tests.support.box import failed
from tests.support.nodes import node_of, processes_with, worker_boxes


def lanes(workers, mark, context):
    env = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    lane = {"engine": "vllm", "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "context": context}
    lane |= {"memory_fraction": 0.15, "env": env | {"OMP_NUM_THREADS": "1", "OF": mark}}
    lane |= {"args": {"dtype": "float32", "enforce-eager": True, "tensor-parallel-size": 3}}
    return {"chat": lane | {"workers": [worker.entry for worker in workers], "accept": {"needle_tokens": [400]}}}


def listening(processes):
    pids = {process.pid for process in processes}
    return {each.laddr for each in psutil.net_connections("tcp") if each.status == "LISTEN" and each.pid in pids}


def test_three_nodes_answer_and_a_worker_killed_in_a_rollout_leaves_the_previous_release_and_no_process(box):
    old_mark, new_mark = f"{box.folder} old", f"{box.folder} new"
    with worker_boxes(box.folder, 2) as workers:
        old = box.roll_out(lanes(workers, old_mark, 2048))
        assert "Paris" in box.ask()
        argv = node_of(0, "OF", old_mark).cmdline()
        beyond_the_link = {
            port for address, port in listening(processes_with("OF", old_mark)) if address != "127.0.0.1"
        }
        assert beyond_the_link <= {int(argv[argv.index("--master-port") + 1])}  # docs/workers.md warns of that one

        rollout = box.start("rollout", "--shape", box.shape(lanes(workers, new_mark, 1024)), "--json")
        next(line for line in rollout.stderr if "healthy after" in line)
        node_of(2, "OF", new_mark).kill()
        rejected = json.loads(rollout.communicate(timeout=1800)[0])
        assert (rejected["verdict"], rejected["live"]) == ("fail", old["release"]), failed(rejected)
        assert (processes_with("OF", new_mark), "Paris" in box.ask()) == ([], True)
        assert [node["state"] for node in box.status()["lanes"]["chat"]["workers"]] == ["running"] * 2
        box.take_down()
        assert processes_with("OF", old_mark) == []
