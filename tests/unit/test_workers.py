"""A lane over several boxes, as far as that needs no second box: its keys, its link and its identity."""

import pytest

from seatrial.base.errors import BadInput
from seatrial.engines import vllm_nodes
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import load_shape
from seatrial.runtimes import process
from seatrial.runtimes.compose_file import instance_yaml
from seatrial.runtimes.links import Interface, connect_to_head, shared_links
from seatrial.runtimes.node_calls import process_mark
from seatrial.runtimes.node_identity import node_identity
from seatrial.scripts.render_compose import render_compose
from tests.support.servers import free_port

LANE = {"engine": "vllm", "model": "org/model", "context": 1024, "workers": ["ops@spark2"], "args": {"tp": 2}}


def spark(number, *, is_cabled=True):
    own = [Interface("lo", "127.0.0.1", "127.0.0.0/8"), Interface("docker0", "172.17.0.1", "172.17.0.0/16")]
    own.append(Interface("enP7s7", f"192.168.1.{number}", "192.168.1.0/24", 10_000))
    fast = Interface(f"enp1s0f{number}", f"169.254.9.{number}", "169.254.0.0/16", 200_000, f"rocep1s0f{number}")
    return own + ([fast] if is_cabled else [])


def test_the_fast_link_comes_first_and_a_missing_cable_leaves_the_slow_one_with_a_warning():
    fast, slow = shared_links([spark(1), spark(2)], is_one_machine=False)
    assert str(fast) == "enp1s0f1 (169.254.9.1) to enp1s0f2 (169.254.9.2), 200 Gb/s, with RDMA"
    assert (fast.is_slow, slow.is_slow) == (False, True)
    assert shared_links([spark(1), spark(2), spark(3, is_cabled=False)], is_one_machine=False)[0].speed_mbps == 10_000
    assert shared_links([spark(1), spark(2)[:2]], is_one_machine=False) == []


def test_nccl_is_kept_on_the_chosen_link_unless_the_lane_names_its_own_devices():
    env = vllm_nodes.link_environment({}, "enp1", "10.0.0.1", "roce1")
    assert (env["NCCL_SOCKET_IFNAME"], env["NCCL_IB_HCA"], env["VLLM_HOST_IP"]) == ("=enp1", "=roce1", "10.0.0.1")
    assert vllm_nodes.link_environment({}, "eth0", "10.0.0.1", None)["NCCL_IB_DISABLE"] == "1"
    assert "NCCL_IB_HCA" not in vllm_nodes.link_environment({"NCCL_IB_HCA": "a,b"}, "enp1", "10.0.0.1", "roce1")


def test_a_head_that_cannot_be_called_is_named():
    assert "cannot connect to 127.0.0.1" in connect_to_head("127.0.0.1", "127.0.0.1", free_port(), "word")["problem"]


def test_a_zombie_a_reused_pid_and_a_reboot_are_not_the_node():
    def stat(state, started):
        return f"7 (VLLM::a) b) {state} {'0 ' * 18}{started} 0 0"

    marks = [process_mark(*seen) for seen in ((stat("S", 5), "a"), (stat("S", 6), "a"), (stat("S", 5), "b"))]
    assert (len(set(marks)), process_mark(stat("R", 5), "a")) == (3, marks[0])
    assert process_mark(stat("Z", 5), "a") is process_mark("", "a") is None


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"args": {}}, "Set args.tensor-parallel-size = 2"),
        ({"args": {"tp": 2, "nnodes": 2}}, "args.nnodes: Seatrial sets this flag"),
        ({"args": {"tp": 2, "distributed-executor-backend": "ray"}}, "own multi-node mode"),
        ({"env": {"VLLM_HOST_IP": "10.0.0.1"}}, "name the interface in `link`"),
        ({"engine": "llamacpp"}, "workers: this key is for vllm lanes"),
        ({"workers": ["a", "a"], "args": {"tp": 3}}, "a is listed twice"),
        ({"workers": ["-oProxyCommand=x"]}, "is not allowed"),
        ({"replicas": 2}, "replicas: each replica"),
        ({"adapter": "./a"}, "adapter: an adapter is not served over several boxes"),
        ({"workers": [], "link": "eth0"}, "link: it is the link to `workers`"),
    ],
)
def test_what_cannot_work_over_several_boxes_is_refused_by_name(box, keys, problem):
    with pytest.raises(BadInput) as refusal:
        load_shape(box.shape({"chat": LANE | keys}))
    assert problem in str(refusal.value)


def test_in_a_container_the_head_is_on_the_boxs_network_and_its_api_on_no_port(box):
    source = load_shape(box.shape({"chat": LANE}, board="spark", runtime="compose"))
    release = render_release(source)
    text = instance_yaml(release, release.services["chat"])
    assert all(part in text for part in ('network_mode: "host"', 'restart: "no"', '"--uds"'))
    assert "0.0.0.0" not in text
    with pytest.raises(BadInput, match="one Compose file starts one box"):
        render_compose(source)


def test_weights_that_differ_in_one_byte_are_told_apart(box):
    (weights := box.folder / "model" / "model.safetensors").parent.mkdir()
    identities = []
    for content in (b"0" * 10**6, b"0" * 500_000 + b"1" + b"0" * 499_999, b"0" * 10**6):
        weights.write_bytes(content)
        lane = box.fake_lane(engine="vllm", model="./model")
        identities.append(
            node_identity(process, render_release(load_shape(box.shape({"chat": lane}))), "chat")["weights"]
        )
    assert identities[0] == identities[2] != identities[1]
