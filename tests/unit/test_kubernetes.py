"""The `kubernetes` runtime, as far as that needs no cluster. tests/cluster has the rest."""

import hashlib
import io
import json
import subprocess
import sys

import pytest
from huggingface_hub import snapshot_download

from seatrial.base.cluster import ClusterTarget, remember
from seatrial.base.errors import BadInput
from seatrial.box.attachment import attach_for
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import load_shape
from seatrial.runtimes import volume_filler
from seatrial.runtimes.kubernetes_objects import object_name
from seatrial.scripts.render_manifests import render_manifests
from tests.support.fake_hub import COMMIT

TABLE = {"context": "lab", "namespace": "llm"}
LANE = {"engine": "vllm", "model": "org/model", "context": 1024}


@pytest.fixture
def shape(box):
    def load(lane=(), **keys):
        keys = {"board": "cuda", "runtime": "kubernetes", "kubernetes": TABLE} | keys
        return load_shape(box.shape({"chat": LANE | dict(lane)}, **keys))

    return load


@pytest.mark.parametrize(
    ("lane", "keys", "problem"),
    [
        ({}, {"kubernetes": {"namespace": "llm"}}, "kubernetes.context"),
        ({}, {"kubernetes": {"context": "lab"}}, "kubernetes.namespace"),
        ({}, {"limits": {"max_temp_c": 90}}, "limits.max_temp_c: not supported on Kubernetes"),
        ({}, {"watch": {"hung_after_s": 9}}, "watch.hung_after_s: not supported on Kubernetes"),
        ({}, {"gateway": {"bind": "0.0.0.0"}}, "gateway.bind: not supported on Kubernetes"),
        ({"resources": {"gpu": 1}}, {}, 'a device such as "nvidia.com/gpu"'),
        ({}, {"runtime": "compose"}, "runtime: it is 'compose', and the shape has a [kubernetes] table"),
        ({"gpus": [0]}, {}, "lanes.chat.gpus: not supported on Kubernetes"),
        ({"on_demand": True}, {"watch": {}}, "lanes.chat.on_demand: not supported on Kubernetes"),
        ({"workers": ["b"], "args": {"tp": 2}}, {}, "lanes.chat.workers: not supported on Kubernetes"),
        ({"adapter": "./adapter"}, {}, "lanes.chat.adapter: not supported on Kubernetes"),
        ({"mounts": [{"source": ".", "target": "/all"}]}, {}, "lanes.chat.mounts: not supported on Kubernetes"),
        ({"resources": {"memory": "8 GB"}}, {}, 'such as "500m" or "8Gi"'),
    ],
)
def test_what_a_cluster_cannot_do_is_refused_by_name(shape, lane, keys, problem):
    with pytest.raises(BadInput) as refusal:
        render_release(shape(lane, **keys))
    assert problem in str(refusal.value)


def test_two_operators_render_the_same_release(shape, box, monkeypatch, tmp_path):
    (box.folder / "template.jinja").write_text("text")
    lane = {"engine": "llamacpp", "mounts": [{"source": "./template.jinja", "target": "/template"}]}
    first = render_release(shape(lane))
    monkeypatch.setenv("SEATRIAL_HOME", str(tmp_path / "another"))
    monkeypatch.setenv("SEATRIAL_CACHE", str(tmp_path / "its cache"))
    assert render_release(shape(lane)).services == first.services


def test_a_shape_for_another_place_than_the_attached_one_is_refused(shape):
    remember(ClusterTarget("production", "llm", "seatrial"))
    for release in (render_release(shape()), render_release(shape(), "compose")):
        with pytest.raises(
            BadInput, match="this home is attached to seatrial in the namespace llm of the context prod"
        ):
            attach_for(release)


def test_manifests_request_the_gpus_allow_a_long_boot_and_hold_no_secret(shape, hub, monkeypatch):
    hub.add("org/model", {"config.json": {}, "model.safetensors": 10**9})
    monkeypatch.setenv("LICENCE", "a-secret-value")
    printed = render_manifests(
        shape({"args": {"tp": 2}, "boot_timeout_s": 30, "resources": {"rdma/hca": 1, "cpu": 2}, "secrets": ["LICENCE"]})
    )
    lane = next(each for each in printed.objects if each["kind"] == "Deployment")["spec"]["template"]["spec"]
    probe, resources = (lane["containers"][0][key] for key in ("startupProbe", "resources"))
    assert (resources["limits"], probe["periodSeconds"] * probe["failureThreshold"]) == (
        {"nvidia.com/gpu": "2", "rdma/hca": "1"},
        600,
    )
    assert printed.secrets == {"seatrial-lane-chat": ["LICENCE"]}
    assert "a-secret-value" not in printed.text()
    assert {each["metadata"]["namespace"] for each in printed.objects} == {"llm"}
    with pytest.raises(BadInput, match="only a rollout can copy it in"):
        render_manifests(shape({"model": "./fake.gguf"}))


def test_each_instance_has_a_valid_name_of_its_own():
    instances = ("chat", "chat.B", "chat-b", "chat_b", "chat.R2.B", "7", "a-", "x" * 40, "x" * 39 + "y.R32.H")
    names = [object_name(ClusterTarget("c", "n", "n" * 20), instance) for instance in instances]
    assert len(set(names)) == len(names)
    assert all(len(name) <= 63 and name[-1].isalnum() and name.replace("-", "").isalnum() for name in names)


def test_the_job_leaves_a_model_that_the_hubs_library_finds_offline_and_fetches_it_once(shape, hub, tmp_path):
    hub.add("org/model", {"config.json": {}, "model.safetensors": b"weights", "onnx/model.onnx": 10**9})
    job = next(each for each in render_manifests(shape()).objects if each["kind"] == "Job")
    command = job["spec"]["template"]["spec"]["containers"][0]["command"]
    order = command[-1].replace('"/models/', f'"{tmp_path}/volume/')
    for _ in range(2):
        said = subprocess.check_output([sys.executable, "-I", "-c", command[2], "fill", order], text=True)
        assert json.loads(said.partition(volume_filler.FETCHED)[2]) == [f"org/model@{COMMIT}"]
    assert hub.downloads == ["org/model/config.json", "org/model/model.safetensors"]
    assert snapshot_download("org/model", cache_dir=tmp_path / "volume" / "hub", local_files_only=True).endswith(COMMIT)


def test_a_file_that_arrives_cut_never_gets_its_name(tmp_path):
    (volume := tmp_path / "volume").mkdir()
    for expected in ({"sha256": hashlib.sha256(b"whole").hexdigest()}, {"size": 5}):
        with pytest.raises(OSError, match="cut or changed"):
            volume_filler.write(volume / "model", io.BytesIO(b"who"), **expected)
    assert list(volume.iterdir()) == []
