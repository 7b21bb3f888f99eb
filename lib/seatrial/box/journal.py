"""The journal of a run that changes the box: each step is on disk before it is taken.

So whenever the driver dies, the state says which release should serve and whether the box may differ from it.
"""

from collections.abc import Sequence
from contextlib import suppress

from seatrial.base import paths
from seatrial.base.files import MIB, utc_now, write_whole
from seatrial.base.secrets import secret
from seatrial.base.waivers import Waiver
from seatrial.box.lock import operator
from seatrial.box.router import Router
from seatrial.box.state import Commit, JournalEntry, State
from seatrial.evidence.writer import Evidence
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import Release

RESERVE_BYTES = 2 * MIB  # freed when a run fails, so that a full disk still has room for the restore's logs and state


def free_reserve() -> None:
    with suppress(OSError):
        (paths.home() / "reserve").unlink()


class Journal:
    def __init__(self, state: State, evidence: Evidence, release: Release) -> None:
        self.state, self.evidence, self.router = state, evidence, Router()
        earlier = state.run
        if earlier:
            evidence.run.recovers = earlier.record
        self.run = state.run = JournalEntry(
            kind=evidence.run.kind,
            release=release.hash,
            previous=state.live,
            who=operator(),
            started=utc_now(),
            record=str(evidence.transcript.with_suffix(".json")),
            touched=bool(earlier and earlier.touched),
        )
        state.last_record = self.run.record
        evidence.before_step = self._write

    def keep_reserve(self) -> None:
        reserve = paths.home() / "reserve"
        if not reserve.exists() or reserve.stat().st_size < RESERVE_BYTES:
            reserve.write_bytes(bytes(RESERVE_BYTES))

    def touch(self, release: Release) -> None:
        """Record that the box may now differ from its live release."""
        self.run.touched = True
        self.state.runtimes = list(dict.fromkeys([*self.state.runtimes, release.runtime]))
        self._save()

    def booted(
        self, seen: Observed, held_gib: float | None, held_by_gpu: Sequence[float] = (), boot_s: float | None = None
    ) -> None:
        self.state.note_boot(seen, held_gib, held_by_gpu, boot_s)
        self._save()

    def commit(self, release: Release, waivers: list[Waiver]) -> None:
        """Make the release live by switching the routes, in one rename. If that fails, the old one is still live."""
        waived = [check.name for check in self.evidence.checks if check.waived]
        used = [waiver for waiver in waivers if any(map(waiver.covers, waived))]
        self.run.commit = Commit(
            live=release.hash,
            accepted=[*(digest for digest in self.state.accepted if digest != release.hash), release.hash],
            runtimes=[release.runtime],
            waived=waived,
            waivers=self.state.waivers | {release.hash: used},
            unset_secrets=_unset_secrets(release),
        )
        self.state.save()
        self.router.switch(release, committed_by=self.run.id)
        self.state.apply_commit()
        self.evidence.must_write = False
        self._save()
        with suppress(OSError):
            write_whole(
                paths.state_backup_file(), self.state.model_dump_json(include={"version", "accepted", "waivers"})
            )

    def begin_restore(self) -> None:
        self.evidence.must_write = False
        free_reserve()

    def close(self, *, needs_person: bool = False) -> None:
        self.router.close()
        self.run.gave_up = needs_person
        self.state.run = self.run if needs_person else None
        self._save()

    def _write(self, step: str) -> None:
        self.run.step = step
        self._save()

    def _save(self) -> None:
        with self.evidence.writing():
            self.state.save()


def _unset_secrets(release: Release) -> list[str]:
    return sorted({name for service in release.services.values() for name in service.secrets if not secret(name)})
