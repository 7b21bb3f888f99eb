"""Predict whether a shape fits its board, or learn a lane's memory table from a real boot.

python scripts/plan_budget.py --shape orin-associate --host-used-gib 8.3
python scripts/plan_budget.py --learn boot.log --shape orin-associate --lane associate
"""

from dataclasses import dataclass
from pathlib import Path

from seatrial.base.errors import BadInput, suggest
from seatrial.base.files import GIB, read_text
from seatrial.box.budget import Demand
from seatrial.box.budget_demands import read_demands
from seatrial.box.budget_plan import plan_budget
from seatrial.box.live import read_box
from seatrial.cli import command
from seatrial.engines import ENGINES
from seatrial.engines.common import BootFacts
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import choose_shape
from seatrial.spec.release import Release

MAX_LOG_MIB = 64


@dataclass
class Learned(command.Result):
    lane: str
    memory: dict[str, float]
    kv_gib: float | None
    kv_tokens: int | None

    def text(self) -> str:
        return "\n".join([f"[lanes.{self.lane}.memory]", *(f"{key} = {value:_}" for key, value in self.memory.items())])


def learn(log: Path, release: Release | None = None, lane: str = "") -> Learned:
    """Read a lane's memory table from its boot log. With a release, the cache's size gives its fixed state too."""
    text = read_text(log, MAX_LOG_MIB, errors="replace")
    demands = {demand.name: demand for demand in read_demands(release)} if release else {}
    if release and lane not in demands and (lane or len(demands) > 1):
        raise BadInput(f"--lane must name the lane that this log is from. {suggest(lane, demands)}")
    lane = lane or next(iter(demands), "NAME")
    engines = [demands[lane].engine] if lane in demands else list(ENGINES)
    boot = next((facts for name in engines if (facts := ENGINES[name].read_boot(text)) != BootFacts()), None)
    if boot is None:
        whose = " or ".join(engines)
        raise BadInput(f"{log}: no memory figures of {whose} were found. Give the whole log of a boot that succeeded.")
    memory = boot.memory | _cache_facts(boot, demands.get(lane))
    if not memory:
        raise BadInput(f"{log}: it gives too few figures for a memory table. Give the whole log of the boot.")
    return Learned(lane, memory, boot.kv_gib, boot.kv_tokens)


def _cache_facts(boot: BootFacts, demand: Demand | None) -> dict[str, float]:
    if not (boot.kv_gib and boot.kv_tokens and boot.context):
        return {}
    token_bytes = boot.kv_gib * GIB / boot.kv_tokens
    if demand is None or not demand.token_bytes or demand.token_bytes > token_bytes * 1.01:
        # One boot cannot tell a hybrid model's fixed state from its tokens' bytes.
        return {"kv_bytes_per_token": round(token_bytes), "state_bytes": 0, "measured_at_context": boot.context}
    state = (token_bytes - demand.token_bytes) * boot.context
    # The log rounds to 0.01 GiB and to whole blocks, which is no state.
    rounding = 0.005 / boot.kv_gib + demand.cache.block_tokens / boot.kv_tokens
    is_rounding = token_bytes - demand.token_bytes < token_bytes * rounding
    facts = {"kv_bytes_per_token": demand.token_bytes, "state_bytes": 0 if is_rounding else int(round(state, -6))}
    return {**facts, **({} if is_rounding or demand.is_token_bytes_exact else {"measured_at_context": boot.context})}


def main(argv: list[str] | None = None) -> int:
    parser, gib = command.parser(__doc__, "shape", "board", "arm"), command.number(float, 0)
    parser.add_argument("--host-used-gib", type=gib, help="Default: measured on that board, else the board's figure.")
    parser.add_argument(
        "--total-gib", type=command.number(float, 0.01), help="For a board of no fixed size, from another machine."
    )
    parser.add_argument("--learn", type=Path, metavar="BOOT_LOG", help="Print the memory table that this log gives.")
    parser.add_argument("--lane", default="", help="With --learn: the lane that the log is from.")
    args = parser.parse_args(argv)

    def job() -> command.Result:
        if args.learn and not (args.shape or args.board):
            return learn(args.learn, None, args.lane)
        release = render_release(choose_shape(args.board, args.shape, args.arm))
        if args.learn:
            return learn(args.learn, release, args.lane)
        return plan_budget(release, read_box().observed, args.host_used_gib, args.total_gib)

    return command.run(job, args.json)


if __name__ == "__main__":
    raise SystemExit(main())
