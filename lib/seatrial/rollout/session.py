"""The box session: the one way in which a command changes what the box serves."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, Literal

from seatrial.base.cluster import attached, require_box
from seatrial.base.console import confirm, say
from seatrial.base.errors import BadInput, NeedsPerson, SeatrialError
from seatrial.base.secrets import pinned
from seatrial.base.signals import Signals
from seatrial.base.waivers import Waiver
from seatrial.box.changes import plan_changes
from seatrial.box.journal import Journal, free_reserve
from seatrial.box.live import Box, read_box
from seatrial.box.lock import locked
from seatrial.box.watcher import is_watched, start_watcher, stop_watcher, watcher_status
from seatrial.evidence.writer import Evidence, Recorded
from seatrial.render.store import load_release
from seatrial.rollout.restore import restore, restore_and_finish
from seatrial.rollout.staging import Stage, take_over_gateway
from seatrial.spec.board import RuntimeName
from seatrial.spec.release import Release
from seatrial.spec.shape import GATEWAY

IN_A_CLUSTER = ("rollout", "rollback", "restart", "boot")  # the others measure, which a tunnel would spoil
REPAIRS = ("boot", "restart")  # the kinds of run that aim at no other release than the live one


class BoxSession:
    """Holds the box for one run, and restores the live release at the end unless a new one was committed.

        with BoxSession("the rollout of X") as session:    # takes the lock
            session.confirm("Continue?")                   # an error up to here has changed nothing, and is raised
            session.begin("rollout", release)              # opens the evidence and the journal, and takes the signals
            ...                                            # an error here is recorded, and the box is restored
            session.commit(release, waivers)               # or `conclude`, for a run that must not stay
        return session.recorded

    A session that continues another is given `takes_over`. It takes no lock, and calls that function as it begins.
    One `for_watcher` takes no lock either: the watcher has handed this process its own.
    """

    evidence: Evidence
    journal: Journal
    recorded: Recorded  # once the session has ended

    def __init__(
        self,
        why: str,
        *runtimes: RuntimeName,
        yes: bool = False,
        takes_over: Callable[[], None] | None = None,
        for_watcher: bool = False,
    ) -> None:
        self.for_watcher = for_watcher
        self.why, self.runtimes, self.yes, self.takes_over = why, runtimes, yes, takes_over
        self.resources = ExitStack()  # closed before the restore, such as a sampler that must not measure it
        self.note_after_restore = ""  # said before the outcome of a restore that worked
        self.outcome_on_error: Callable[[], str] = lambda: ""  # the outcome of a run that an error ends
        self._held, self._signals = ExitStack(), Signals()
        self._phase: Literal["planning", "running", "committed", "ended"] = "planning"
        self._outcome = ""

    @cached_property
    def box(self) -> Box:
        """The box as it was before this run changed it."""
        return read_box(*self.runtimes)

    @property
    def is_committed(self) -> bool:
        return self._phase == "committed"

    def __enter__(self) -> BoxSession:
        if self.takes_over is None and not self.for_watcher:
            self._held.enter_context(locked(self.why))
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: Any) -> bool:
        self._signals.hold()
        if self._phase in ("planning", "ended"):
            return bool(self._held.__exit__(kind, error, trace))
        with self._held:
            self.evidence.must_write = False  # a full disk must not stop what follows
            try:
                self.resources.close()
            finally:
                self._finish(error)
        return True

    def confirm(self, question: str) -> None:
        if not self.yes:
            confirm(question)

    def undo_added_secrets(self) -> None:
        """Go on without the secrets that a run which died added, such as a key that no client has."""
        self._held.enter_context(pinned(self.box.secrets_to_undo()))

    def begin(self, kind: str, release: Release, waivers: Sequence[Waiver] = (), *, must_write: bool = True) -> None:
        """Start the run. If an earlier one left the box down, a full disk can fail this run but not its restore."""
        if not release.cluster:
            require_box(f"{release.title} is for a box. That")
        elif kind not in IN_A_CLUSTER or not attached():
            raise BadInput(f"`{kind}` is not supported on Kubernetes.")
        is_down = not must_write or bool(self.box.state.run and self.box.state.run.touched)
        if is_down:
            free_reserve()
        self.evidence = self._held.enter_context(Evidence(kind, release.name, release, waivers, must_write=not is_down))
        state, last_record = self.box.state, self.box.state.last_record
        if state.run and state.run.kind not in REPAIRS and (self.for_watcher or kind == "restart"):
            state.rollback_to = state.run.previous or state.live  # `rollback` still means undoing that run
        self.journal = Journal(state, self.evidence, release)
        if self.for_watcher:  # `follow` is for the operator's runs
            state.last_record = last_record
        self._held.callback(self.journal.router.close)
        if self.takes_over:
            self.takes_over()
        self._phase, self.evidence.must_write = "running", must_write
        self._held.enter_context(self._signals)

    def stage(self, release: Release, beside: Collection[str] = ()) -> Stage:
        """Prepare to boot a release while users are served. `beside` names the live lanes that stay up."""
        self.box = take_over_gateway(self.box, release, self.journal)
        gateway = [seen for seen in self.box.observed if seen.name == GATEWAY]
        restarts = plan_changes(release, gateway)[-1].action == "restart"
        return Stage.of(release, self.box, beside, restarts_gateway=restarts)

    def commit(self, release: Release, waivers: list[Waiver]) -> None:
        """Switch users to the release and make it live, so that nothing is restored."""
        with self.evidence.step("commit"):
            self.conclude(f"{release.title} is live at {release.url}.")
            if is_watched(release):  # first, so that no kill leaves the release without one
                start_watcher(release)
            self.journal.commit(release, waivers)
            self._phase = "committed"

    def conclude(self, outcome: str) -> None:
        """End the run's work with this outcome. No signal interrupts what follows."""
        self._signals.hold()
        self._outcome = outcome

    def go_on_after_interrupt(self) -> None:
        """Let a signal interrupt the run again, after one that only ended a part of it."""
        self._signals.listen_again()

    def recover(self) -> None:
        """Make restoring the live release the whole run, as after a reboot. A full disk does not stop it."""
        live = self.box.require_live()
        self.begin("boot", live, must_write=False)
        self._phase = "ended"  # after an interrupt, there is nothing else to restore
        serves, outcome = restore(live, self.journal, self.evidence.add_check)
        self.recorded = self.evidence.finish(outcome, None if serves else NeedsPerson.exit_code)
        self.journal.close(needs_person=not serves)
        self._see_to_watcher()

    def end(self, outcome: str, exit_code: int | None = None) -> Recorded:
        """End a run that has itself left the box as it should be, so that nothing is restored."""
        self._signals.hold()
        self.recorded, self._phase = self.evidence.finish(outcome, exit_code), "ended"
        self.journal.close()
        self._see_to_watcher()
        return self.recorded

    def successor(self, outcome: str) -> BoxSession:
        """Return a session that starts from what runs now. Once it begins, restoring the box is its duty."""

        def hand_over() -> None:
            self.evidence.must_write = False
            self.recorded, self._phase = self.evidence.finish(outcome), "ended"

        self._signals.hold()
        return BoxSession(self.why, *self.runtimes, yes=True, takes_over=hand_over)

    def _finish(self, error: BaseException | None) -> None:
        if self.is_committed:
            self.recorded = self.evidence.finish(self._outcome)
            self.journal.close()
            self._see_to_watcher()
            if error:
                raise error
        else:
            outcome = self.outcome_on_error() if error else self._outcome
            self.recorded = restore_and_finish(self.box, self.journal, error, outcome, self.note_after_restore)
            self._see_to_watcher()

    def _see_to_watcher(self) -> None:
        """Leave the live release with a watcher if it asks for one, and else with none."""
        if self.for_watcher:
            return
        try:
            live = load_release(digest) if (digest := self.journal.state.live) else None
            if not (live and is_watched(live)):
                stop_watcher()
            elif watcher_status().state != "running":
                with pinned({} if self.is_committed else self.box.secrets_in_use()):
                    start_watcher(live)
        except (SeatrialError, OSError) as error:
            say(f"Warning: the watcher could not be started or ended: {error}")
