"""The evidence of one run: a transcript that is appended as it goes, and a JSON record beside it."""

from __future__ import annotations

import hashlib
import itertools
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seatrial.base import paths, secrets
from seatrial.base.console import plain, say
from seatrial.base.errors import Rejected
from seatrial.base.files import open_private, replacing, utc_now, write_json
from seatrial.base.verdict import EXIT_CODES, Check, Verdict, overall
from seatrial.base.waivers import Waiver
from seatrial.cli.command import Result
from seatrial.evidence.provenance import Scrubber, provenance
from seatrial.evidence.reader import time_after_all
from seatrial.evidence.record import Restore, RunRecord, ServiceFacts, Step, record_hash

if TYPE_CHECKING:
    from _typeshed import DataclassInstance
    from typing_extensions import Unpack

    from seatrial.spec.release import Release

INDENT = " " * 11


@dataclass
class Recorded(Result):
    verdict: Verdict
    outcome: str
    exit_code: int
    checks: list[Check]
    transcript: Path
    record: Path

    def text(self) -> str:
        problems = [str(check) for check in self.checks if check.verdict != "pass"]
        return "\n".join([*problems, f"{self.verdict}: {self.outcome}", f"Transcript: {self.transcript}"])

    def exit_status(self) -> int:
        return self.exit_code


class Evidence:
    def __init__(
        self,
        kind: str,
        name: str,
        release: Release | None = None,
        waivers: Sequence[Waiver] = (),
        *,
        must_write: bool = True,
    ) -> None:
        self.before_step: Callable[[str], None] = lambda step: None
        self.must_write = must_write  # False while the box is being restored, which a full disk must not stop
        self._scrubber = Scrubber(release)
        self._digest = hashlib.sha256()
        started = utc_now()
        stem = f"{started[:10]}-{kind}-{re.sub(r'[^A-Za-z0-9.]+', '-', name)}"
        self.transcript = paths.evidence() / f"{stem}-{os.getpid()}.txt"
        with self.writing():
            self.transcript = _claim(paths.evidence(), stem)
        run = self.run = RunRecord(
            kind=kind, shape=name, started=started, pid=os.getpid(), waivers=list(waivers), **provenance()
        )
        run.sorts_as = time_after_all(paths.evidence(), started)
        if release:
            run.arm, run.shape_hash, run.release = release.arm, release.shape_hash, release.hash
            run.board, run.runtime = release.shape.board, release.runtime
        self.checks = run.checks
        self._json, self._last_written = run.as_json(), run.as_json()
        self._append("\n".join([f"Seatrial {kind}: {name}", *(f"WAIVED     {waiver}" for waiver in waivers), ""]))
        for key in ("arm", "shape_hash", "release", "board", "runtime", "started", "commit", "machine"):
            if (value := getattr(run, key)) is not None:
                self._append(f"{key:<11}{value}")
        self._append(f"{'versions':<11}{_pairs(run.versions)}\n")
        self.save()

    def __enter__(self) -> Evidence:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Close the evidence of a run that an error ended. Such a run cannot pass."""
        if error is not None and self.run.finished is None:
            self.must_write = False
            self.add_check(Check(self.current_step, "inconclusive", str(error) or type(error).__name__))
            self.finish("Ended early.")

    @property
    def current_step(self) -> str:
        return self.run.steps[-1].name if self.run.steps else "start"

    @property
    def restore_checks(self) -> list[Check]:
        return self.run.restore.checks if self.run.restore else []

    @property
    def record(self) -> dict[str, Any]:
        """The record as JSON, with what was attached. Another program's edit stays until the run changes that key."""
        before, self._last_written = self._last_written, self.run.as_json()
        self._json |= {key: value for key, value in self._last_written.items() if value != before.get(key)}
        self._json |= {"versions": self.run.versions, "services": self.run.services}
        return self._json

    @record.setter
    def record(self, stored: dict[str, Any]) -> None:
        self._json = stored

    @contextmanager
    def step(self, name: str, subject: str = "") -> Iterator[None]:
        """Time a step. `name` is its action, such as boot, and `subject` what it acts on."""
        step = Step(name, subject, utc_now())
        self.run.steps.append(step)
        self.before_step(step.name)
        self._tell(f"{step.started[11:19]}Z  {step.name}")
        self.save()
        began = time.monotonic()
        try:
            yield
        finally:
            step.seconds = round(time.monotonic() - began, 3)

    def describe(self, text: str) -> None:
        """Add a paragraph to the transcript, outside any step."""
        self._append(f"{text}\n")

    def note(self, text: str, *, quiet: bool = False) -> None:
        """Add a line under the current step. A quiet one is not shown on the terminal."""
        indented = "\n".join(INDENT + line for line in text.splitlines())
        (self._append if quiet else self._tell)(indented)

    def add_versions(self, versions: dict[str, str]) -> None:
        if versions:
            self.run.versions |= versions
            self.note(_pairs(versions))

    def add_facts(self, service: str, **facts: Unpack[ServiceFacts]) -> None:
        (self.run.restore or self.run).services.setdefault(service, {}).update(facts)

    def keep_log(self, service: str, log: str) -> Path | None:
        """Store a log beside the transcript, masked as the transcript is. Return None if the disk has no room."""
        names = (self.transcript.with_suffix(f".{service}.{number}.log") for number in itertools.count(1))
        path = next(name for name in names if not name.exists())
        try:
            with replacing(path) as draft, open_private(draft) as file:  # it may hold a secret that nothing marks
                file.write(self._scrubber.text(plain(log)).encode(errors="replace"))
        except OSError:
            return None
        return path

    def attach(self, section: DataclassInstance, key: str = "", *, without: str = "") -> None:
        """Record a dataclass as it is now: under `key`, or else each field that is set at the top level."""
        fields = {name: value for name, value in asdict(section).items() if name != without}
        self._json |= {key: fields} if key else {name: value for name, value in fields.items() if value is not None}

    def with_waivers(self, check: Check) -> Check:
        is_waived = check.verdict != "pass" and any(waiver.covers(check.name) for waiver in self.run.waivers)
        return replace(check, waived=is_waived)

    def add_check(self, check: Check) -> Check:
        """Record a check, and return it with any waiver applied."""
        check = self.with_waivers(check)
        self.checks.append(check)
        self.note(str(check))
        return check

    def add_not_judged(self, name: str, why: str) -> None:
        """Record that a check before the boot could not tell either way. It does not bear on the verdict."""
        self.run.not_judged = (self.run.not_judged or {}) | {name: why}
        self.note(f"Not judged: {name}: {why}")

    def require(self, check: Check) -> None:
        """Record the check, and raise Rejected unless it passed or was waived."""
        if (recorded := self.add_check(check)).verdict != "pass" and not recorded.waived:
            raise Rejected(check.name)

    def start_restore(self, title: str) -> None:
        """Start the part about the release that is restored, which is recorded separately."""
        self._scrubber.hide(secrets.known_values())
        self.run.restore = Restore(title)
        self._tell(f"\nRestoring {title}.")

    def add_restore_check(self, check: Check) -> None:
        self.restore_checks.append(check)
        self.note(f"restore: {check}")

    def finish(self, outcome: str, exit_code: int | None = None) -> Recorded:
        """Close the evidence. The verdict follows from the checks alone."""
        verdict = overall(self.checks)
        exit_code = exit_code or EXIT_CODES[verdict]
        run = self.run
        run.finished, run.verdict, run.outcome, run.exit_code = utc_now(), verdict, outcome, exit_code
        self._append("")
        for key, value in (("finished", run.finished), ("outcome", outcome), ("checks", len(self.checks))):
            self._append(f"{key:<11}{value}".replace("\n", f"\n{INDENT}"))
        self._append(f"record     {record_hash(self._scrubber.data(self.record))}\nverdict    {verdict}")
        self.run.transcript_sha256 = self._digest.hexdigest()
        self.save()
        said = self._scrubber.without_secrets
        checks = [replace(check, detail=said(check.detail)) for check in self.checks]
        return Recorded(
            verdict, said(outcome), exit_code, checks, self.transcript, self.transcript.with_suffix(".json")
        )

    def save(self) -> None:
        with self.writing():
            write_json(self.transcript.with_suffix(".json"), self._scrubber.data(self.record))

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            if self.must_write:
                raise

    def _tell(self, line: str) -> None:
        say(self._scrubber.without_secrets(line))
        self._append(line)

    def _append(self, line: str) -> None:
        data = f"{self._scrubber.text(plain(line))}\n".encode(errors="replace")
        with self.writing():
            with self.transcript.open("ab") as transcript:
                transcript.write(data)
            self._digest.update(data)


def _claim(folder: Path, stem: str) -> Path:
    """Create the first free transcript of this name. Creation is exclusive, so no run overwrites another."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        path = folder / f"{stem}{f'-{number}' if number > 1 else ''}.txt"
        if not path.with_suffix(".json").exists():
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                continue
            break
    return path


def _pairs(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())
