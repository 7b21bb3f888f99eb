import hashlib
import json
import re
from pathlib import Path

from seatrial.base import paths
from seatrial.base.verdict import Check
from seatrial.evidence.provenance import Scrubber
from seatrial.evidence.writer import Evidence


def test_it_is_on_disk_as_it_goes_and_sealed_at_the_end():
    evidence = Evidence("rollout", "mine")
    record = evidence.transcript.with_suffix(".json")
    assert re.fullmatch(r"\d{4}-\d\d-\d\d-rollout-mine\.txt", evidence.transcript.name)
    with evidence.step("boot chat"):
        assert "Z  boot chat" in evidence.transcript.read_text()
        assert json.loads(record.read_text())["verdict"] is None
        evidence.add_check(Check("chat.context", "fail", "too small", {"context": 1}))
    evidence.finish("Done.")
    sealed = json.loads(record.read_text())
    assert (sealed["verdict"], sealed["checks"][0]["figures"]) == ("fail", {"context": 1})
    assert sealed["transcript_sha256"] == hashlib.sha256(evidence.transcript.read_bytes()).hexdigest()


def test_a_second_run_never_overwrites_the_first():
    assert len({Evidence("accept", "mine").transcript for _ in range(3)}) == 3


def test_it_holds_no_secret_and_no_home_path(monkeypatch):
    monkeypatch.setenv("SEATRIAL_API_KEY", 'open "sesame"')
    paths.home().mkdir()
    (paths.home() / "secrets.env").write_text("OTHER=from-the-file\n")
    leak = f'open "sesame" from-the-file {Path.home()}/model {paths.home()}/logs /home/someone/x'
    evidence = Evidence("rollout", "mine")
    evidence.add_check(Check("boot", "fail", leak, {"argv": [leak]}))
    recorded = evidence.finish("Done.")
    clean = "[secret] [secret] ~/model $SEATRIAL_HOME/logs ~/x"
    assert clean in recorded.transcript.read_text()
    assert json.loads(recorded.record.read_text())["checks"][0]["figures"] == {"argv": [clean]}
    assert "sesame" not in recorded.text()


def test_evidence_goes_beside_the_nearest_shapes_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("SEATRIAL_EVIDENCE")
    assert paths.evidence() == paths.home() / "evidence"
    for name in ("evidence", "shapes/deeper"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir("shapes/deeper")
    (tmp_path / "__init__.py").touch()
    assert paths.evidence() == tmp_path / "evidence"
    monkeypatch.chdir(paths.packaged("evidence"))
    assert paths.evidence() != Path.cwd()  # Seatrial's own package, which also has a `shapes` beside it


def test_a_secret_that_was_cut_or_escaped_is_still_masked(monkeypatch):
    value = "abc\\defghijklmnopqrstuvwxyz"
    monkeypatch.setenv("SOME_TOKEN", value)
    assert Scrubber().text(f"{value[:15]}, {value!r}") == "[secret], '[secret]'"


def test_the_librarys_own_evidence_package_is_not_taken_for_the_evidence_folder(monkeypatch):
    monkeypatch.delenv("SEATRIAL_EVIDENCE")
    monkeypatch.chdir(library := paths.packaged("__init__.py").parent)
    assert paths.evidence() != library / "evidence"


def test_a_user_in_an_ssh_address_is_not_taken_for_a_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/root")
    assert Scrubber().text("ssh://root@box /root/a file:///root/a") == "ssh://root@box ~/a file://~/a"
