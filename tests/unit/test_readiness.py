"""Each check before a download, on a stand-in board with a scripted `docker`."""

import json
import shutil
import sys
from collections import namedtuple
from pathlib import Path

import pytest
import tomlkit

from seatrial.base import paths
from seatrial.box.budget_plan import plan_budget
from seatrial.checks.readiness import Readiness
from seatrial.engines import ENGINES
from seatrial.engines.common import diagnose, known_image
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import load_shape
from seatrial.scripts.check_box import check_box
from tests.support.board import StandInBoard
from tests.support.box import failed, steps
from tests.support.memory import memory_box

GIB = 2**30
JETPACK_6 = {"driver_version": "540.4.0", "tegra": "# R36 (release), REVISION: 4.3, GCID: 1\n"}
WORKSTATION = {"model": None, "tegra": None, "name": "NVIDIA GeForce RTX 4090", "memory.total,memory.used": "24564, 5"}
DOCKER = """cd "$(dirname "$0")/.."; echo "$*" >> docker.calls
case $1 in
  info) cat info;; compose) echo 2.30;; ps) ;; manifest) cat manifest;;
  image) [ -e image ] && case $4 in *Id*) echo sha256:1;; *) cat image;; esac;;
  run) cat run; exit "$(cat run.code)";;
  *) exit 1;;
esac"""


@pytest.fixture
def board(tmp_path, monkeypatch):
    stand_in = StandInBoard(tmp_path / "board").create()
    stand_in.install(monkeypatch)
    stand_in.add_program("docker", DOCKER)
    stand_in.set(info=info())
    monkeypatch.setenv("SEATRIAL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("seatrial.runtimes.compose.compose_command", lambda: (("docker", "compose"), "2.30"))
    monkeypatch.setattr(
        "seatrial.runtimes.compose_images.which", lambda name: shutil.which(name, path=stand_in.folder / "bin")
    )
    free_disk(monkeypatch, 500)
    return stand_in


def info(runtimes=("runc", "nvidia"), root="/"):
    return json.dumps({"ServerVersion": "28", "Runtimes": dict.fromkeys(runtimes), "DockerRootDir": root})


def free_disk(monkeypatch, gib):
    usage = namedtuple("usage", "free")
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage((gib(str(folder)) if callable(gib) else gib) * GIB))


def shape(board="orin", **lane):
    lanes = {"chat": {"engine": "vllm", "model": "org/m", "context": 4096, **lane}}
    Path("s.toml").write_text(tomlkit.dumps({"schema": 1, "board": board, "lanes": lanes}))
    return "./s.toml"


def outcome(name, check):
    release = render_release(load_shape(name))
    readiness = Readiness({check: Readiness.of(release, release.lanes).pending[check]})
    found = readiness.run()
    return f"{found[0].verdict}: {found[0].detail}" if found else f"not judged: {readiness.not_judged.get(check)}"


def test_a_ready_orin_passes_and_a_stock_one_is_told_every_fix(board):
    ready = check_box(load_shape("orin-associate"))
    assert [check for check in ready.checks if check.verdict != "pass" and check.name != "ports"] == []
    assert "is not on the box yet" in ready.not_judged["associate.flags"]

    board.set(**JETPACK_6, mode="MODE_30W", sudo="no", info=info(["runc"]))
    problems = failed(check_box(load_shape("orin-associate")).as_json())
    assert "Flash JetPack 7" in problems["driver"]
    assert "sudo apt-get install nvidia-container-toolkit && sudo nvidia-ctk runtime configure" in problems["toolkit"]
    assert "`sudo nvpmodel -m 0`" in problems["power_mode"]
    assert 'sysctl -w vm.drop_caches=3" | sudo tee /etc/sudoers.d/seatrial' in problems["drop_caches"]
    assert "pull" not in (board.folder / "docker.calls").read_text()


@pytest.mark.parametrize(
    ("files", "keys", "expected"),
    [
        ({}, {}, "pass: driver 595.78 and Jetson Linux 39.2.0, enough for CUDA 13"),
        (JETPACK_6, {}, "fail: vllm/vllm-openai:v0.27.1 is built for CUDA 13 and needs driver 580"),
        (JETPACK_6 | {"driver_version": "[N/A]"}, {}, "fail: "),
        (JETPACK_6, {"image": "vllm/vllm-openai:v0.27.1-cu129"}, "pass: "),
        (JETPACK_6, {"image": "mine:1"}, "not judged: "),
        (JETPACK_6 | {"image": '["CUDA_VERSION=13.1.0"]'}, {"image": "mine:1"}, "fail: mine:1"),
        (JETPACK_6 | {"image": '["CUDA_VERSION=12.6.0"]'}, {}, "pass: "),  # what is on the box counts, not its name
        (JETPACK_6, {"env": {"NVIDIA_DISABLE_REQUIRE": "1"}}, "not judged: "),
        ({"driver_version": None, "tegra": None}, {}, "not judged: "),
        (WORKSTATION | {"driver_version": "570.86.15"}, {"board": "cuda"}, "ubuntu-drivers install nvidia:580"),
        (WORKSTATION | {"driver_version": "580.00"}, {"board": "cuda"}, "pass: "),
    ],
)
def test_the_driver_against_the_images_cuda(board, files, keys, expected):
    board.set(**files)
    assert expected in outcome(shape(**keys), "driver")


@pytest.mark.parametrize(
    ("image", "cuda"),
    [("v0.9.2", 12), ("v0.19.1", 12), ("v0.19.1-cu130", 13), ("v0.27.1", 13), ("v1.0.0", 13), ("gemma4", None)],
)
def test_what_an_images_tag_tells(image, cuda):
    assert known_image(f"vllm/vllm-openai:{image}", ENGINES["vllm"].KNOWN_IMAGES).cuda_major == cuda


@pytest.mark.parametrize("name", ["orin", "thor", "spark", "cuda"])
def test_every_gpu_board_needs_the_toolkit(board, name):
    assert outcome(shape(name), "toolkit").startswith("pass")
    board.set(info=info(["runc"]))
    assert outcome(shape(name), "toolkit").startswith("fail")
    board.add_program("nvidia-container-runtime-hook", "true")  # which is enough for a device reservation
    assert outcome(shape(name), "toolkit").startswith("pass" if name in ("spark", "cuda") else "fail")


@pytest.mark.parametrize(
    ("mode", "keys", "expected"),
    [
        ("MODE_30W", {"context": 2**20}, "fail: in MODE_30W"),
        ("MODE_30W", {}, "pass: MODE_30W. Warning"),
        ("MAXN", {"context": 2**20}, "pass: MAXN"),
        ("120W", {"board": "thor", "context": 2**20}, "pass: 120W"),
    ],
)
def test_the_power_mode(board, mode, keys, expected):
    board.set(mode=mode)
    assert outcome(shape(**keys), "power_mode").startswith(expected)


def test_only_a_large_lane_needs_the_right_to_drop_caches(board):
    board.set(sudo="no")
    assert outcome(shape(), "drop_caches").startswith("fail")
    assert outcome(shape(memory_fraction=0.06), "drop_caches").startswith("not judged")
    Path("small.gguf").write_text("GGUF")
    assert outcome(shape(engine="llamacpp", model="./small.gguf"), "drop_caches").startswith("not judged")


def test_a_card_that_the_box_lacks(board):
    board.set(**WORKSTATION)
    assert outcome(shape("cuda", gpus=[0]), "gpus").startswith("pass")
    assert "names GPU 1, and the box has 1" in outcome(shape("cuda", gpus=[1]), "gpus")
    assert outcome(shape("cuda", env={"CUDA_VISIBLE_DEVICES": "2"}), "gpus").startswith("fail")
    assert outcome(shape("cuda", args={"tp": 2}), "gpus").startswith("fail")
    assert "fail" not in outcome(shape("cuda", args={"tp": 2, "distributed-executor-backend": "ray"}), "gpus")


def test_files_that_the_engine_cannot_load(board, hub):
    Path("empty").mkdir()
    Path("text.gguf").write_text("text")
    Path("m.gguf").write_text("GGUF")
    hub.add("org/m", {"m.gguf": 9})
    assert 'are for engine = "llamacpp"' in outcome(shape(), "chat.model")
    assert "has no weights" in outcome(shape(model="./empty"), "chat.model")
    for keys in (
        {"model": "./text.gguf"},
        {"mmproj": "./empty"},
        {"args": {"lora": [str(Path("text.gguf").absolute())]}},
    ):
        assert "is not a GGUF file" in outcome(
            shape(**{"engine": "llamacpp", "model": "./m.gguf"} | keys), "chat.model"
        )


@pytest.mark.parametrize("is_lagging_mirror", [True, False])
def test_models_and_images_on_one_disk_add_up(board, hub, monkeypatch, tmp_path, is_lagging_mirror):
    hub.add("org/m", {"config.json": {}, "model.safetensors": 20 * GIB, "onnx/model.onnx": 20 * GIB})
    hub.is_lagging_mirror = is_lagging_mirror
    board.set(info=info(root=str(tmp_path)))
    for free_gib, expected in ((47, "pass: "), (40, "fail: "), (0.2, "fail: ")):
        free_disk(monkeypatch, free_gib)
        assert outcome(shape(), "disk").startswith(f"{expected}the disk of {tmp_path} needs 46.0 GiB")
    assert hub.downloads == ["org/m/config.json"]


def test_dockers_own_disk_is_held_to_the_registrys_size(board, hub, monkeypatch):
    hub.add("org/m", {"model.safetensors": GIB})
    layers = {"OCIManifest": {"layers": [{"size": 2 * GIB}, {"size": GIB}]}}
    manifests = [{"Descriptor": {"platform": {"architecture": name}}, **layers} for name in ("amd64", "arm64")]
    board.set(info=info(root="/proc/docker"), manifest=json.dumps(manifests))
    free_disk(monkeypatch, lambda folder: 9.5 if folder == "/proc" else 500)
    assert "fail: the disk of /proc needs 10.0 GiB, and has 9.5 free" in outcome(shape(image="mine:1"), "disk")
    board.set(image="[]")
    assert outcome(shape(image="mine:1"), "disk").startswith("pass")


def test_offline_the_disk_is_judged_by_what_is_known(board, monkeypatch):
    assert outcome(shape(), "disk").startswith("not judged: the size of org/m is unknown")
    free_disk(monkeypatch, 5)
    assert outcome(shape(), "disk").startswith("fail")


def test_a_model_that_the_hub_will_not_give_out(board, hub):
    assert outcome(shape(), "chat.model").startswith("inconclusive: the hub does not give out org/m")
    hub.add("org/gated", {"config.json": {}, "model.safetensors": GIB})
    hub.gated.add("org/gated")
    assert "Accept its terms" in outcome(shape(model="org/gated"), "chat.model")


HOOK = "docker: Error response from daemon: nvidia-container-cli: requirement error: unsatisfied condition: cuda>=13.0"
NO_PYTHON = 'docker: Error response from daemon: exec: "python3": executable file not found in $PATH'


@pytest.mark.parametrize(
    ("engine", "code", "output", "expected"),
    [
        ("vllm", 0, "UserWarning: sm_87 is not in the list\nCUDA0: Orin", "pass: "),
        ("vllm", 125, HOOK, "fail: "),
        ("vllm", 1, "RuntimeError: CUDA error: no kernel image is available for execution on the device", "fail: "),
        ("vllm", 1, "RuntimeError: The NVIDIA driver on your system is too old (found version 12060).", "fail: "),
        ("vllm", 1, "torch.AcceleratorError: CUDA error: out of memory", "not judged: "),
        ("vllm", 1, "ModuleNotFoundError: No module named 'torch'", "not judged: "),
        ("vllm", 127, NO_PYTHON, "not judged: "),
        ("llamacpp", 0, "Available devices:\n  CUDA0: Orin (7620 MiB, 4000 MiB free)", "pass: "),
        ("llamacpp", 0, "Available devices:\n", "fail: "),
    ],
)
def test_starting_the_image_with_the_gpu(board, engine, code, output, expected):
    board.set(image='["CUDA_VERSION=13.0"]', run=output, **{"run.code": str(code)})
    assert outcome(shape(engine=engine, env={"HTTPS_PROXY": "http://u:hunter22@proxy"}), "chat.gpu").startswith(
        expected
    )
    assert "hunter22" not in (board.folder / "docker.calls").read_text()
    assert "--runtime=nvidia" in (board.folder / "docker.calls").read_text()


def test_an_image_for_the_cpu_may_serve_on_a_gpu_board(board):
    board.set(image="[]", run="Available devices:\n", **{"run.code": "0"})
    assert outcome(shape(engine="llamacpp", image="ghcr.io/ggml-org/llama.cpp:server"), "chat.gpu").startswith("not ")


def test_memory_that_a_stopped_engine_left_is_dropped_before_it_is_measured(board):
    release = render_release(load_shape("orin-associate"))
    board.hold(2**23, 43)
    board.set(sudo="no")
    unsure = plan_budget(release, [])
    assert (unsure.verdict, unsure.host_used_gib, bool(unsure.warnings)) == ("pass", 48.8, True)
    board.set(sudo="allowed")
    clean = plan_budget(release, [])
    assert (clean.verdict, clean.host_used_gib, clean.warnings) == ("pass", 5.8, [])


@pytest.mark.parametrize(("name", "is_retried"), [("orin", True), ("cpu", False)])
def test_a_failed_memory_profile_is_retried_on_unified_memory_and_each_log_is_kept(board, tmp_path, name, is_retried):
    secret = "hf_" + "a1" * 12
    log = f"first line, with {secret}\n" + "loading\n" * 5000 + "ValueError: No available memory for the cache blocks"
    with memory_box(tmp_path) as box:
        lane = box.fake_lane({"die_in_boot": log}, engine="vllm", memory_fraction=0.05, command=[sys.executable])
        result = box.roll_out({"chat": lane}, board=name, code=1)
    assert ("retry chat" in steps(result)) == is_retried
    kept = sorted(paths.evidence().glob("*.log"))
    assert [path.read_text() for path in kept] == [log.replace(secret, "[secret]")] * (1 + is_retried)
    assert str(kept[-1]) in "".join(failed(result).values())


def test_a_failed_check_stops_nothing_and_can_be_waived(board, tmp_path):
    with memory_box(tmp_path) as box:
        board.set(sudo="allowed")
        lanes = {"chat": box.fake_lane(memory={"resident_gib": 20})}
        first = box.roll_out(lanes, board="orin", name="first")["release"]
        board.set(sudo="no")
        pids, refused = box.pids(), box.roll_out(lanes, board="orin", code=1)
        assert (steps(refused), box.pids()) == (["preflight"], pids)
        waived = box.roll_out(lanes, "--waive", "drop_caches", "--reason", "no sudo here", board="orin")
        assert box.run("rollback")["live"] == first
    assert [(check["name"], check["waived"]) for check in waived["checks"] if check["verdict"] != "pass"] == [
        ("drop_caches", True)
    ]


DERIVED = "User-specified max_model_len (1048576) is greater than the derived max_model_len (262144 in config.json)."


@pytest.mark.parametrize(
    "harmless",
    [
        f"(APIServer pid=1) WARNING 09-13 03:27:50 [model.py:2190] {DERIVED}",
        f"{DERIVED} VLLM_ALLOW_LONG_MAX_MODEL_LEN must be used with extreme caution.",
        "INFO 09-13 03:27:50 [import_utils.py:9] skipped a backend. ImportError: no deep_gemm",
        "/lib/torch/cuda.py:1: UserWarning: CUDA out of memory, so trying a smaller workspace",
    ],
)
def test_a_warning_is_never_the_cause_of_a_later_failure(harmless):
    cause = "(EngineCore pid=9) ERROR 09-13 03:31:00 [core.py:1] RuntimeError: an illegal instruction"
    assert diagnose(f"{harmless}\n{cause}\nexiting", ENGINES["vllm"].FAILURES) == (cause, None)
    assert diagnose(f"ValueError: {DERIVED} To allow overriding this", ENGINES["vllm"].FAILURES)[1].repeats


def test_a_validation_error_is_quoted_with_its_cause():
    log = (
        "(APIServer pid=7) ValidationError: 1 validation error for VllmConfig\n(APIServer pid=7)   Value error, 9 heads"
    )
    assert diagnose(log, [])[0].endswith("for VllmConfig: Value error, 9 heads")
