"""Hosts that give scripted answers. tests/e2e/test_fleet.py has real ones, over ssh."""

import os
from pathlib import Path

import pytest

from seatrial.base.errors import CheckFailed, CouldNotRun, NeedsPerson
from seatrial.base.wheel import build
from seatrial.fleet.bundle import Bundle, unpack
from seatrial.fleet.remote import HostStatus, Remote
from seatrial.fleet.targetfile import load_target
from seatrial.render.shapefile import load_shape
from seatrial.scripts.plan_fleet import plan_fleet
from seatrial.scripts.reconcile_fleet import reconcile_fleet
from tests.support.targets import write_target

OTHER = {"release": "0123456789ab", "shape": "other", "shape_hash": "", "source": "", "runtime": "", "written": None}


def declare(**keys):
    write_target(fleet={"hosts": {"a": {"shape": "./scratch.toml", **keys}}})


@pytest.fixture
def status(box, monkeypatch):
    """The fields of the status that the fleet's one host reports."""
    box.shape()
    declare()
    fields = {"box": "a", "build": build()}
    monkeypatch.setattr(Remote, "look", lambda _: HostStatus(**fields))
    return fields


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda box, status: declare(python="other"), ["a: its table in the target file was edited"]),
        (
            lambda box, status: box.shape({"chat": box.fake_lane(context=2048)}),
            ["a: its shape, or a file that the shape names, was edited"],
        ),
        (
            lambda box, status: status.update(live=OTHER),
            ["a: what it serves was rolled out, rolled back or stopped", 'a: action: "add" -> "change"'],
        ),
        (lambda box, status: status.update(build="0+0"), ["a: the Seatrial on it was installed, replaced or removed"]),
        (lambda box, status: status.update(unknown="no route", build=None), ['a: action: "add" -> "unknown"']),
    ],
)
def test_a_stale_plan_says_what_changed(box, status, change, said):
    plan_fleet(out="plan.json")
    change(box, status)
    with pytest.raises(CheckFailed, match="Plan again") as stale:
        reconcile_fleet(saved_plan="plan.json")
    assert [line.strip() for line in str(stale.value).splitlines() if line.startswith("  a: ")] == said


def test_a_damaged_list_of_hosts_is_explained(status):
    (file := load_target()).claim()
    (file.folder / "hosts.json").write_text('{"version": 1, "hosts": [{"name": "a"}]}')
    with pytest.raises(NeedsPerson, match=r"hosts\.json is damaged"):
        plan_fleet()


def test_an_apply_ends_if_a_hosts_error_cannot_be_logged(status, monkeypatch):
    def raising(error):
        def call(*_, **__):
            raise error

        return call

    monkeypatch.setattr(Remote, "ask", raising(CouldNotRun("no route")))
    monkeypatch.setattr("seatrial.fleet.apply.audit", raising(OSError("the disk is full")))
    with pytest.raises(OSError, match="the disk is full"):
        reconcile_fleet()


def test_a_file_that_is_made_executable_after_it_was_sent_becomes_so_on_the_host(box):
    Path("serve.sh").write_text("#!/bin/sh\n")
    shape = box.shape({"chat": box.fake_lane(command=["./serve.sh"])})
    for mode in (0o644, 0o755):
        Path("serve.sh").chmod(mode)
        sent = unpack(Bundle.of(load_shape(shape)).packed())
        assert os.access(sent.with_name("serve.sh"), os.X_OK) == (mode == 0o755)
