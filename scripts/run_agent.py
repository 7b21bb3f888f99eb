"""Start a coding agent on the research program of this run's board.

    python scripts/run_agent.py --agent "my-agent --prompt {prompt}"

In the command, {program} becomes the program's path and {prompt} its text. With neither, the text is added last.
"""

import re
import shlex
import shutil

from seatrial.base import runner
from seatrial.base.errors import BadInput, CouldNotRun
from seatrial.base.files import read_text
from seatrial.cli import command
from seatrial.research.repository import Repository
from seatrial.research.runs import ResearchRun
from seatrial.research.settings import FILE, load_settings
from seatrial.scripts.show_research import show_research

PLACE = re.compile(r"\{(program|prompt)\}")


def run_agent(agent: str = "") -> command.Result:
    repository = Repository.around()
    header = ResearchRun.find(repository).header
    try:
        words = shlex.split(agent) or load_settings(repository.root).agent
    except ValueError as error:
        raise BadInput(f"--agent: {error}.") from None
    if not words:
        raise BadInput(f"No agent is named. Give --agent COMMAND, or set `agent` in {FILE}.")
    if "/" not in words[0] and not shutil.which(words[0]):
        raise BadInput(f"--agent: {words[0]} is not on the PATH.")
    program = repository.root / header.setup.program
    facts = f"This run is on the board {header.board}. You may edit only: {', '.join(header.setup.editable)}."
    values = {"program": str(program), "prompt": f"{facts}\n\n{read_text(program, 1)}"}
    words = words if any(map(PLACE.search, words)) else [*words, "{prompt}"]
    if code := runner.attach([PLACE.sub(lambda match: values[match[1]], word) for word in words], repository.root):
        raise CouldNotRun(f"The agent exited {code}. research.status shows what it did.")
    return show_research(header.tag)


def main(argv: list[str] | None = None) -> int:
    return command.run_with_flags(run_agent, command.parser(__doc__, "agent").parse_args(argv))


if __name__ == "__main__":
    raise SystemExit(main())
