"""Readiness: the checks that a release gets before anything stops. Each runs as early as it can."""

from collections.abc import Callable, Iterable
from functools import cache, partial

from seatrial.base.errors import BadInput, NotJudged
from seatrial.base.verdict import Check, Finding
from seatrial.box.budget_demands import summarize_lane
from seatrial.checks import board_checks, engine_checks, six_bit_checks
from seatrial.checks.worker_checks import WorkerChecks
from seatrial.engines import ENGINES
from seatrial.models.hub_lookup import HubRefused
from seatrial.spec.release import Release

ReadinessCheck = Callable[[], Finding | None]  # None: it does not apply


class Readiness:
    """Call `run` before any download, and again once the programs are fetched, for the checks that needed them."""

    def __init__(self, checks: dict[str, ReadinessCheck]) -> None:
        self.pending = checks
        self.not_judged: dict[str, str] = {}  # by check: why. Such a check neither passes nor stops the run

    @classmethod
    def of(
        cls, release: Release, starting: Iterable[str], *, is_rollback: bool = False, may_install: bool = False
    ) -> "Readiness":
        """Check the board, and each of the lanes that would start. `may_install` is for Seatrial, on their workers."""
        if release.cluster:  # the pods of the fetch show what its nodes lack
            return cls({f"{name}.model": partial(_model_mistake, release, name) for name in starting})
        images = cache(partial(board_checks.images_of, release))
        checks: dict[str, ReadinessCheck] = {}
        if release.board.gpu_access != "none":
            checks["driver"] = lambda: board_checks.driver(release, images())
            for check in (board_checks.toolkit, board_checks.gpus, board_checks.power_mode, board_checks.drop_caches):
                checks[check.__name__] = partial(check, release)
            for name in ("power_mode", "drop_caches") if is_rollback else ():  # it has passed here before
                checks[name] = partial(_as_advice, checks[name])
        checks["disk"] = lambda: board_checks.disk(release, images())
        for name in starting:
            checks[f"{name}.model"] = partial(_model, release, name)
            for lane_check in (engine_checks.gpu, engine_checks.image_files, engine_checks.flags):
                checks[f"{name}.{lane_check.__name__}"] = partial(lane_check, release, name)
            if name in release.plugins:
                checks[f"{name}.kv_scales"] = partial(six_bit_checks.calibration, release, name)
                checks[f"{name}.plugin"] = partial(engine_checks.plugin, release, name)
            if release.services[name].workers:
                workers = WorkerChecks(release, name, may_install=may_install)
                checks |= {f"{name}.workers": workers.free, f"{name}.link": workers.link}
        return cls(checks)

    @classmethod
    def of_plan(
        cls, release: Release, starting: Iterable[str], *, is_on_the_board: bool, has_its_files: bool
    ) -> "Readiness":
        """Check only the shape's own mistakes, as far as they show from this machine."""
        checks: dict[str, ReadinessCheck] = {}
        for name in starting:
            checks[f"{name}.model"] = partial(_model_mistake, release, name)
            if name in release.plugins and has_its_files:
                checks[f"{name}.kv_scales"] = partial(six_bit_checks.calibration, release, name)
            if is_on_the_board and not release.cluster:
                parse = has_its_files and ENGINES[release.shape.lanes[name].engine].COMMAND_LINE.is_quick
                checks[f"{name}.flags"] = partial(engine_checks.flags, release, name, parse=parse)
        return cls(checks)

    def run(self) -> list[Check]:
        checks = []
        for name, check in list(self.pending.items()):
            self.not_judged.pop(name, None)
            try:
                checks += [finding.named(name)] if (finding := check()) else []
            except NotJudged as why:
                self.not_judged[name] = str(why)
                if isinstance(why, engine_checks.NotFetched):
                    continue
            del self.pending[name]
        return checks


def _model(release: Release, name: str) -> Finding | None:
    """Report a model that cannot be served, or that the hub will not give out."""
    lane, error = release.shape.lanes[name], summarize_lane(release, name).error
    if isinstance(error, HubRefused):
        return Finding("inconclusive", str(error))
    unusable = None if lane.command else ENGINES[lane.engine].unusable_model(lane)  # another program may load it
    return _model_mistake(release, name) or (Finding("fail", unusable) if unusable else None)


def _model_mistake(release: Release, name: str) -> Finding | None:
    error = summarize_lane(release, name).error
    mistake = str(error) if isinstance(error, BadInput) else six_bit_checks.model_mistake(release, name)
    return Finding("fail", mistake) if mistake else None


def _as_advice(check: ReadinessCheck) -> Finding | None:
    if (finding := check()) and finding.verdict != "pass":
        raise NotJudged(f"a rollback goes on, but {finding.detail}")
    return finding
