"""Check, time and judge the kernel that is committed, and add it to the run's ledger.

python scripts/score_experiment.py --init --tag wide-tiles
python scripts/score_experiment.py --hypothesis "Wider tiles hide the page look-up"
python scripts/score_experiment.py --stack 1a2b3c4,5d6e7f8
"""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import PurePosixPath
from typing import Any

from seatrial.base import runner
from seatrial.base.console import Elapsed, say
from seatrial.base.errors import BadInput, CheckFailed, CouldNotRun, quoted
from seatrial.base.files import locked_folder, utc_now
from seatrial.base.verdict import Verdict
from seatrial.cli import command
from seatrial.evidence.provenance import Scrubber
from seatrial.ledger import Status, judge
from seatrial.research.repository import Repository
from seatrial.research.runs import BRANCH, EXPORTS, PARKED, Experiment, Header, ResearchRun, folder_of
from seatrial.research.settings import setup_for
from seatrial.spec.board import detect_board, read_machine
from seatrial.sweep.measure import FRESH_CODE, TRIES, measure, sharing_servers, timings_table
from seatrial.sweep.plan import load_sweep

VERDICTS: dict[Status, Verdict] = {"baseline": "pass", "keep": "pass", "parked": "pass", "noisy": "inconclusive"}
NOISY = "Evaluate it again when the box is quiet. If the box has changed for good, start a new run."
OUTPUTS = (EXPORTS, "evidence")  # they may change during a run
CODE = (".py", ".toml", ".ini", ".cfg", ".pth", ".so")  # a new file of these kinds could change the harness


@dataclass(frozen=True)
class Claim:
    hypothesis: str = ""
    author: str = ""
    sources: Sequence[str] = ()
    stacked: Sequence[str] = ()


@dataclass
class Scored(command.Result):
    verdict: Verdict
    tag: str
    best: str | None
    row: Experiment

    def text(self) -> str:
        steps = {"baseline": f"The branch is {BRANCH}{self.tag}.", "noisy": NOISY}
        back = f"Go back with `git reset --hard {self.best:.12}`." if self.best != self.row.commit else ""
        return f"{self.row.status}: {self.row.reason}. {steps.get(self.row.status, back)}".rstrip()

    def as_json(self) -> dict[str, Any]:
        return {"verdict": self.verdict, "tag": self.tag, "best": self.best, **self.row.model_dump()}


def start_run(tag: str = "", board: str = "", url: str = "") -> Scored:
    """Start a run with the kernel as its baseline. If the baseline fails, no branch is made."""
    board = board or detect_board(read_machine())
    tag = tag or f"{utc_now()[:10]}-{board}"
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,59}", tag) or f"{BRANCH}{tag}/" == PARKED:
        raise BadInput(
            f"--tag: {quoted(tag, 70)} is not allowed. Use up to 60 letters, digits, - and _, and not `parked`."
        )
    with _locked_repository() as repository:
        if repository.commit(f"refs/heads/{BRANCH}{tag}") or folder_of(repository, tag).exists():
            raise BadInput(f"There is a run named {tag} already. Give another --tag.")
        if (base := repository.commit()) is None:
            raise BadInput("The repository has no commit yet. Commit the kernel and its harness.")
        header = Header(tag=tag, board=board, base=base, setup=setup_for(repository.root, board))
        run = ResearchRun(folder_of(repository, tag), header, [])
        row = _experiment(repository, run, Claim("The kernel as it stands"), url)
        if row.status != "baseline":
            raise (CouldNotRun if row.status == "noisy" else CheckFailed)(f"There is no baseline: {row.reason}.")
        repository.git("switch", "--quiet", "--create", f"{BRANCH}{tag}")
        return _record(repository, run, row)


def score_experiment(claim: Claim, url: str = "") -> Scored:
    with _locked_repository() as repository:
        run = ResearchRun.find(repository)
        return _record(repository, run, _experiment(repository, run, claim, url))


def stack_experiments(commits: str, claim: Claim, url: str = "") -> Scored:
    """Apply parked commits to the best as one new commit, and evaluate that."""
    with _locked_repository() as repository:
        run = ResearchRun.find(repository)
        editable, parked = run.header.setup.editable, {row.commit: row for row in run.rows if row.status == "parked"}
        names = commits.replace(",", " ").split()
        if not names or (wrong := [name for name in names if repository.commit(name) not in parked]):
            known = ", ".join(commit[:12] for commit in parked) or "there are none"
            raise BadInput(f"--commits: {wrong[0] if names else 'it'} is not a parked commit of this run: {known}.")
        _require_clean(repository, run)
        if run.best and repository.differing(run.best.commit, "HEAD", paths=editable):
            raise BadInput(f"The kernel is not the best one. First run `git reset --hard {run.best.commit:.12}`.")
        rows = [parked[commit] for commit in dict.fromkeys(str(repository.commit(name)) for name in names)]
        hypothesis = claim.hypothesis or " + ".join(row.hypothesis for row in rows)
        try:
            for row in rows:
                repository.apply(str(row.against), row.commit, editable)
            repository.git("commit", "--quiet", f"--message={hypothesis}", "--", *editable)
        except CouldNotRun as error:
            repository.git("restore", "--source=HEAD", "--staged", "--worktree", "--", *editable)
            raise BadInput(f"They cannot be stacked, so nothing was changed. Combine them by hand. {error}") from None
        sources = list(dict.fromkeys([*claim.sources, *(source for row in rows for source in row.sources)]))
        claim = Claim(hypothesis, claim.author, sources, [row.commit for row in rows])
        return _record(repository, run, _experiment(repository, run, claim, url))


@contextmanager
def _locked_repository() -> Iterator[Repository]:
    """Lock the repository. Two sweeps at once would disturb each other, so a second one waits."""
    repository = Repository.around()
    repository.private_folder.mkdir(exist_ok=True)
    with locked_folder(repository.private_folder):
        yield repository


def _require_clean(repository: Repository, run: ResearchRun) -> None:
    editable = run.header.setup.editable
    if edited := repository.differing("HEAD", paths=editable) + repository.untracked(editable):
        raise BadInput(f"{edited[0]} has uncommitted changes. Commit them, so that the ledger names what was timed.")
    harness = [".", *(f":(exclude){path}" for path in (*editable, *OUTPUTS))]
    changed = repository.differing(run.header.base, paths=harness)
    changed += repository.differing(run.header.base, "HEAD", paths=harness)
    # A kernel may read any file in these folders.
    near = {PurePosixPath(path).parent for path in (*editable, run.header.setup.sweep)}
    new = map(PurePosixPath, repository.untracked([*harness, ":(exclude)*.pyc"]))
    if changed := changed + [str(path) for path in new if path.suffix in CODE or near & set(path.parents)]:
        remedy = "Put it back, move it away, or start another run." if run.rows else "Commit it first."
        raise BadInput(f"The harness has changed: {changed[0]} is not as in {run.header.base:.12}. {remedy}")


def _experiment(repository: Repository, run: ResearchRun, claim: Claim, url: str) -> Experiment:
    _require_clean(repository, run)
    setup, best, commit = run.header.setup, run.best, str(repository.commit())
    if best and not repository.differing(best.commit, commit, paths=setup.editable):
        raise BadInput("The kernel is the same as the best one, so any gain would be noise. Commit a change.")
    if not setup.check and load_sweep(repository.root / setup.sweep).tolerance is None:
        raise BadInput(f"Nothing would check the results. Give the setup a `check`, or {setup.sweep} a `tolerance`.")
    row = Experiment(
        number=len(run.rows),
        date=utc_now(),
        status="crash",
        reason="",
        hypothesis=claim.hypothesis or repository.git("log", "-1", "--format=%s"),
        author=claim.author or repository.git("log", "-1", "--format=%an"),
        sources=list(claim.sources),
        commit=commit,
        against=best.commit if best else None,
        stacked=list(claim.stacked),
        correctness=False,
    )
    try:
        row.correctness = _passes_check(repository, run)
        _sweep_and_judge(repository, run, row, url)
        if row.status == "baseline":
            _confirm_baseline(repository, run, row, url)
        if row.status == "keep":
            say("Confirming it by a second sweep.")
            _sweep_and_judge(repository, run, row, url)  # replaces the first, whose gain may be luck
            row.reason += "" if row.status == "keep" else ", in the sweep that was to confirm it"
    except (CheckFailed, runner.TimedOut) as error:
        row.status, row.reason = "crash", str(error).rstrip(".")
    _require_clean(repository, run)
    if repository.commit() != commit:
        raise BadInput("The commit changed while it was being timed, so nothing was recorded.")
    return row


def _confirm_baseline(repository: Repository, run: ResearchRun, row: Experiment, url: str) -> None:
    """Sweep until two in a row agree. Beside a disturbed baseline, every later sweep would seem noisy."""
    for _ in range(TRIES):
        say("Confirming it by another sweep.")
        earlier = row.model_dump()
        _sweep_and_judge(repository, run, row, url)
        if row.status != "baseline" or judge(row.model_dump(), earlier)[0] != "noisy":
            return
    row.status, row.reason = "noisy", "no two sweeps in a row agreed on the reference's time"


def _passes_check(repository: Repository, run: ResearchRun) -> bool:
    setup = run.header.setup
    if not setup.check:
        return True
    argv = [sys.executable if setup.check[0] == "python" else setup.check[0], *setup.check[1:]]
    with Elapsed("checking"):
        done = runner.outcome(argv, env=FRESH_CODE, timeout_s=setup.check_timeout_s, cwd=repository.root)
    if done.returncode:
        say(done.stdout[-4000:].rstrip())
    return done.returncode == 0


def _sweep_and_judge(repository: Repository, run: ResearchRun, row: Experiment, url: str) -> None:
    setup = run.header.setup
    sweep = load_sweep(path := repository.root / setup.sweep).model_copy(update={"others": {}})
    timings = measure(sweep, path.parent, sharing_servers(url))
    say(timings_table(timings))
    problems = [check for check in timings.checks(sweep.tolerance) if check.verdict != "pass"]
    row.sweeps.append(asdict(timings))
    row.correctness &= all(check.verdict != "fail" for check in problems)
    row.geomean = timings.geomean["candidate"]
    row.per_L = {str(at): cell.ratio for at, cell in timings.by_length("candidate").items()}
    row.ref_us = {str(at): cell.median_us for at, cell in timings.by_length("reference").items()}
    row.status, row.reason, row.rel = judge(
        row.model_dump(), run.best.model_dump() if run.best else None, setup.min_gain, setup.noise
    )
    if problems:
        row.status = "noisy" if row.correctness else "discard"
        row.reason = "; ".join(problem.detail for problem in problems)


def _record(repository: Repository, run: ResearchRun, row: Experiment) -> Scored:
    row = Experiment(**Scrubber().data(row.model_dump()))
    repository.git("update-ref", f"refs/seatrial/{run.header.tag}/{row.number}", row.commit)  # or git would collect it
    if row.status == "parked":
        repository.git(
            "update-ref", f"refs/tags/{PARKED}{repository.git('rev-parse', '--short', row.commit)}", row.commit
        )
    run.append(row)
    return Scored(VERDICTS.get(row.status, "fail"), run.header.tag, run.best.commit if run.best else None, row)


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__, "tag", "hypothesis", "author", "source")
    parser.add_argument("--init", action="store_true", help="Start a run.")
    parser.add_argument("--board", default="", help="With --init. Default: the detected board.")
    parser.add_argument("--stack", metavar="COMMITS", help=command.HELP["commits"])
    parser.add_argument("--url", default="", help="A server that shares the device. Default: the live release.")
    args = parser.parse_args(argv)
    claim = Claim(args.hypothesis, args.author, args.source)

    def job() -> Scored:
        if args.init:
            return start_run(args.tag, args.board, args.url)
        return (
            score_experiment(claim, args.url) if args.stack is None else stack_experiments(args.stack, claim, args.url)
        )

    return command.run(job, args.json)


if __name__ == "__main__":
    raise SystemExit(main())
