"""The built-in Orin shape, and the checks of an image, on a stand-in board with unified memory."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import requests

from seatrial.base import paths
from seatrial.render.shapefile import load_shape
from seatrial.runtimes.compose_images import docker_info
from tests.support.board import StandInBoard
from tests.support.box import IMAGE, failed, steps, unavailable
from tests.support.fake_hub import fake_hub
from tests.support.servers import FAKE_ENGINE

NVFP4 = "nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4"
W4A16 = "useful-quants/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-W4A16"
WINDOWS = {NVFP4: 2**20, f"{NVFP4}-DSpark": 2**20, W4A16: 262_144}
WINDOWS |= {"Qwen/Qwen3-Embedding-0.6B": 32_768, "Qwen/Qwen3-Reranker-0.6B": 40_960}


@pytest.fixture
def board(box, tmp_path):
    stand_in = StandInBoard(tmp_path / "board").create()
    box.command = stand_in.command
    return stand_in


def record(result):
    return json.loads(Path(result["record"]).read_text())


def served_model(box):
    return requests.get(f"{box.url}/v1/models").json()["data"][0]["root"]


@pytest.fixture
def gpu_box(compose_box, board):
    if "nvidia" not in docker_info()["Runtimes"]:
        unavailable("Docker has no runtime named nvidia. tests/support/nvidia_runtime.sh stands in for one")
    return compose_box


def image_with_vllm(folder):
    """Build the test image with the board's `vllm`, which there sees an empty board."""
    tests = FAKE_ENGINE.parents[1]
    for name in ("support/board_vllm.py", "support/fake_engine.py", "data/vllm-flags.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tests / name, folder / name)
    (folder / "held").mkdir()
    (folder / "vllm").write_text('#!/bin/sh\nexec python3 /board/support/board_vllm.py /board "$@"\n')
    (folder / "vllm").chmod(0o755)
    (folder / "Dockerfile").write_text(f"FROM {IMAGE}\nCOPY . /board\nENV PATH=/board:$PATH CUDA_VERSION=13.0.1\n")
    subprocess.run(["docker", "build", "--quiet", "--tag", "seatrial-test-vllm:1", folder], check=True)
    return "seatrial-test-vllm:1"


@pytest.mark.drill
@pytest.mark.parametrize("runtime", ["process", "compose"])
def test_the_orin_shape_through_a_rollout_an_ab_and_a_rollback(box, board, runtime, monkeypatch, request):
    """The shape is the built-in one on a free port. Under Compose, its images are the test's own too."""
    vllm = [sys.executable, str(FAKE_ENGINE.with_name("board_vllm.py")), str(board.folder)]
    board.add_program("vllm", f'exec {shlex.join(vllm)} "$@"')
    shutil.copytree(paths.packaged("shapes/templates"), "templates")
    text = paths.packaged("shapes/orin-associate.toml").read_text().replace("port = 8001", f"port = {box.port}")
    if runtime == "compose":
        request.getfixturevalue("gpu_box")
        text = re.sub(r'(?m)^image = ".*"', f'image = "{image_with_vllm(box.folder / "image")}"', text)
        text = text.replace("[gateway]\n", f'[gateway]\nbase_image = "{IMAGE}"\n')
    Path("orin-associate.toml").write_text(text)
    shape = ["--shape", "./orin-associate.toml", "--runtime", runtime]
    with fake_hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("SEATRIAL_CACHE", str(box.folder / "cache"))
        for repo, window in WINDOWS.items():
            hub.add(repo, {"config.json": {"max_position_embeddings": window}, "model.safetensors": repo.encode()})

        board.set(mode="MODE_30W", sudo="needs a password")  # as it ships
        assert list(failed(box.run("rollout", *shape, code=1))) == ["power_mode", "drop_caches"]
        assert not any(name.endswith(".safetensors") for name in hub.downloads)

        board.set(mode="MAXN", sudo="allowed")
        first = box.run("rollout", *shape)
        passed = {check["name"] for check in first["checks"]}
        assert {"driver", "power_mode", "drop_caches", "disk", "associate.flags", "rerank.flags"} < passed
        assert {"associate.needle.1040000.streamed", "associate.agentic", "limits.temperature"} < passed
        assert record(first)["samples"] | {"source": "tegrastats", "max_temp_c": 71.5} == record(first)["samples"]

        compared = box.run("ab", "--arms", "nvfp4,w4a16", *shape, "--adopt")
    assert (compared["decision"], compared["winner"], served_model(box)) == ("adopt", "w4a16", W4A16)
    assert not [step for step in steps(compared) if step.startswith("retry")]
    assert load_shape("./orin-associate.toml").shape.lanes["associate"].model == W4A16

    assert (box.run("rollback")["live"], served_model(box)) == (first["release"], NVFP4)
    if runtime == "compose":  # the rest looks inside the lanes
        return
    port = json.loads((paths.release_folder(first["release"]) / "release.json").read_text())["services"]["associate"]
    counts = requests.get(f"http://127.0.0.1:{port['port']}/seen").json()["counts"]
    asked = [key for key in counts if key.startswith("template_kwargs")]
    assert asked == ['template_kwargs {"enable_thinking": false, "thinking": false}']

    box.run("down")
    assert board.free_gib() < 5  # the stopped lanes' memory is still held
    assert box.run("plan", *shape)["budget"]["host_used_gib"] == 5.8


def test_the_image_is_started_with_the_gpu_before_anything_stops(gpu_box):
    box = gpu_box
    first = box.roll_out(board="orin")
    assert "runs on a stand-in" in {check["name"]: check["detail"] for check in first["checks"]}["chat.gpu"]
    pids, no_gpu = box.pids(), "ggml_cuda_init: failed to initialize CUDA: CUDA driver version is insufficient"
    broken = box.roll_out({"chat": box.fake_lane({"devices": no_gpu})}, board="orin", code=1)
    assert no_gpu in failed(broken)["chat.gpu"]
    missing = box.roll_out({"chat": box.fake_lane() | {"command": ["/app/llama-server"]}}, board="orin", code=1)
    assert "cannot run /app/llama-server" in failed(missing)["chat.gpu"]
    unmounted = box.fake_lane(args={"chat-template-file": str(box.folder / "fake.gguf"), "grammar-file": "/bin/sh"})
    assert (
        "does not exist in the container"
        in failed(box.roll_out({"chat": unmounted}, board="orin", code=1))["chat.image_files"]
    )
    assert box.pids() == pids


def test_a_snapshots_links_resolve_and_what_was_compiled_outlives_the_container(compose_box):
    box, snapshot = compose_box, compose_box.folder / "models--org--m" / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    (snapshot.parents[1] / "blobs").mkdir()
    (snapshot.parents[1] / "blobs" / "b1").write_text("seven b")
    (snapshot / "model.safetensors").symlink_to("../../blobs/b1")
    lanes = {"chat": box.fake_lane(engine="vllm", model=str(snapshot), memory_fraction=0.05)}

    def compile_in_lane():
        script = (
            'echo "$FLASHINFER_WORKSPACE_BASE" >> "$VLLM_CACHE_ROOT"; while read l; do echo $l; done < $VLLM_CACHE_ROOT'
        )
        box.roll_out(lanes)
        return subprocess.check_output(["docker", "exec", f"{paths.project()}-chat-1", "sh", "-c", script]).split()

    try:
        assert compile_in_lane() == [b"/var/tmp/flashinfer"]
        assert "read 7" in box.text("logs", "--lane", "chat")
        box.run("down")
        assert len(compile_in_lane()) == 2
    finally:
        box.run("down")
        subprocess.run(["docker", "volume", "rm", f"{paths.project()}_chat-compiled"], check=True)
