import os
import subprocess
from pathlib import Path

import psutil
import pytest

from seatrial.base import paths
from seatrial.box.state import load_state
from seatrial.models import hub
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import load_shape
from seatrial.render.store import store_release, stored_releases
from tests.support.memory import memory_box

SIZE = 100_000


@pytest.fixture
def box(tmp_path, monkeypatch):
    monkeypatch.setenv("SEATRIAL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(psutil, "process_iter", psutil.Process().children)  # not those of the whole machine
    with memory_box(tmp_path) as in_memory:
        yield in_memory


def fetched(box, repo, file="model.gguf"):
    """A shape whose GGUF file is on the box as a download leaves it. Return it, the file and the downloaded blob."""
    shape = box.shape({"chat": box.fake_lane(model=repo, gguf_file=file)}, name=f"{repo[4:]}-{file[:-5]}")
    gguf, snapshot = Path(render_release(load_shape(shape)).models["chat"]), hub.snapshot_folder(repo, "abc")
    blob = snapshot.parents[1] / "blobs" / file[:-5]
    for folder in (gguf.parent, snapshot, blob.parent):
        folder.mkdir(parents=True, exist_ok=True)
    blob.write_bytes(b"GGUF".ljust(SIZE))
    (snapshot / file).symlink_to(os.path.relpath(blob, snapshot))
    gguf.hardlink_to(blob)
    gguf.with_name("origin.json").write_text('{"origin": "a test"}')
    return shape, gguf, blob


def rolled_out(box, *models):
    found = [fetched(box, *model.split()) for model in models]
    return [(box.run("rollout", "--shape", shape)["release"], gguf, blob) for shape, gguf, blob in found]


def bytes_on_disk(folder):
    files = [path.lstat() for top in ("home", "cache") for path in (folder / top).rglob("*") if not path.is_dir()]
    return sum({status.st_ino: status.st_size for status in files}.values())


def test_it_frees_what_it_says_and_rollback_works_afterwards(box):
    oldest, earlier, live = rolled_out(box, "org/one", "org/two", "org/three")
    rejected = box.roll_out({"chat": box.fake_lane({"answer": "Lyon"})}, code=1)["release"]
    before = bytes_on_disk(box.folder)
    pruned = box.run("prune", "--keep", "1", "--yes")
    assert SIZE < pruned["freed_bytes"] == pytest.approx(before - bytes_on_disk(box.folder), abs=500)
    assert [[path.exists() for path in release[1:]] for release in (oldest, earlier, live)] == [
        *([False, False], [True, True], [True, True])
    ]
    assert set(stored_releases()) == set(load_state().accepted) == {earlier[0], live[0]} - {rejected}
    assert (box.folder / "fake.gguf").exists()
    assert box.run("prune", "--keep", "1", "--yes")["freed_bytes"] == 0
    assert box.run("rollback")["live"] == earlier[0]
    assert "is not one accepted release" in box.run("rollback", "--release", oldest[0], code=2)["error"]


def test_a_model_stays_while_a_process_that_was_started_with_it_runs(box):
    (_, gguf, _), _ = rolled_out(box, "org/one", "org/two")
    with subprocess.Popen(["cat", "-", gguf], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL):
        box.run("prune", "--keep", "0", "--yes")
    assert gguf.exists()


def test_of_one_repository_only_the_file_that_is_no_longer_served_goes(box):
    old, live = rolled_out(box, "org/one q8.gguf", "org/one q4.gguf")
    assert box.run("prune", "--keep", "0", "--yes")["freed_bytes"] > SIZE
    assert [path.exists() for path in (*old[1:], *live[1:])] == [False, False, True, True]
    assert [path.name for path in hub.snapshot_folder("org/one", "abc").iterdir()] == ["q4.gguf"]


def test_a_model_stays_if_a_kept_shape_names_it_by_its_path_or_nothing_of_this_home_brought_it(box):
    [(_, gguf, _)], (_, other, blob) = rolled_out(box, "org/one"), fetched(box, "org/never-served")
    box.roll_out({"chat": box.fake_lane(model=str(gguf))})
    box.run("prune", "--keep", "0", "--yes")
    box.roll_out()
    box.run("prune", "--keep", "0", "--yes")
    assert gguf.exists() and other.exists() and blob.exists()


@pytest.mark.parametrize("is_damaged", [False, True])
def test_what_another_home_needs_stays(box, monkeypatch, is_damaged):
    (_, gguf, blob), _ = rolled_out(box, "org/one", "org/two")
    with monkeypatch.context() as other:
        other.setenv("SEATRIAL_HOME", str(box.folder / "other"))
        theirs = render_release(load_shape(box.folder / "one-model.toml"))
        store_release(theirs, {})
        stored = paths.release_folder(theirs.hash) / "release.json"
    if is_damaged:
        stored.write_text("{")
    assert bool(box.run("prune", "--keep", "0", "--yes")["notes"]) == is_damaged
    assert gguf.exists() and blob.exists() and stored.exists()


@pytest.mark.parametrize("how", ["link", "same folder"])
def test_the_users_own_hub_cache_is_never_touched(box, monkeypatch, how):
    (box.folder / "cache").mkdir()
    if how == "link":
        (box.folder / "own").mkdir()
        paths.hub().symlink_to(box.folder / "own")
    else:
        monkeypatch.setenv("HF_HUB_CACHE", str(paths.hub()))
    (_, gguf, blob), _ = rolled_out(box, "org/one", "org/two")
    pruned = box.run("prune", "--keep", "0", "--yes")
    assert (gguf.exists(), blob.exists(), "Downloads stay" in pruned["notes"][0]) == (False, True, True)
    assert sum(item["bytes"] for item in pruned["removed"] if item["kind"] != "releases") < SIZE


def test_nothing_is_deleted_without_a_yes_and_a_run_that_died_keeps_its_releases(box, monkeypatch):
    (old, gguf, _), (live, *_) = rolled_out(box, "org/one", "org/two")
    assert "no terminal" in box.run("prune", "--keep", "0", code=2)["error"]
    with monkeypatch.context() as terminal:
        terminal.setattr("sys.stdin.isatty", lambda: True)
        terminal.setattr("sys.stdin.readline", lambda: "n")
        box.run("prune", "--keep", "0", code=2)
    box.killed_in_boot(box.folder / "one-model.toml")
    assert (set(box.run("prune", "--keep", "0", "--yes")["kept"]), gguf.exists()) == ({old, live}, True)
    assert "negative" in box.run("prune", "--keep=-1", code=2)["error"]
