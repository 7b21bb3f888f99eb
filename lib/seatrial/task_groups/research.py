"""The `research.*` tasks: the loop that tunes a kernel."""

from seatrial.cli.command import Result
from seatrial.cli.pipeline import pipeline


@pipeline
def research_init(tag: str = "", board: str = "", url: str = "") -> Result:
    """Start a research run: a fresh branch, with the kernel as it stands for its baseline.

    --board: Whose editable files and program to use. Default: the detected board.
    """
    from seatrial.scripts.score_experiment import start_run

    return start_run(tag, board, url)


@pipeline
def research_evaluate(hypothesis: str = "", author: str = "", source: list[str] | None = None, url: str = "") -> Result:
    """Check, time and judge the committed kernel, and add it to the ledger."""
    from seatrial.scripts.score_experiment import Claim, score_experiment

    return score_experiment(Claim(hypothesis, author, source or []), url)


@pipeline
def research_stack(commits: str = "", hypothesis: str = "", author: str = "", url: str = "") -> Result:
    """Apply several parked commits, and evaluate them as one."""
    from seatrial.scripts.score_experiment import Claim, stack_experiments

    return stack_experiments(commits, Claim(hypothesis, author), url)


@pipeline
def research_status(tag: str = "") -> Result:
    """Show the ledger and its progress."""
    from seatrial.scripts.show_research import show_research

    return show_research(tag)


@pipeline
def research_export(tag: str = "") -> Result:
    """Write the ledger, its chart and the best patch to research/runs/."""
    from seatrial.scripts.show_research import show_research

    return show_research(tag, export=True)


@pipeline
def research_run(agent: str = "") -> Result:
    """Start a coding agent on the research program."""
    from seatrial.scripts.run_agent import run_agent

    return run_agent(agent)
