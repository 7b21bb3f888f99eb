"""Hide a code in long, fresh prompts, and check that the model recalls it from a cold start.

    python scripts/needle_probe.py --url http://127.0.0.1:8001 --tokens 1000,8000 --depths 0.1,0.5

Each cell also times the prefill, and the decoding at that depth. --repeats times the decoding again on the warm
prefix, without paying for the prefill twice.
"""

import argparse
import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from seatrial.base.console import Elapsed
from seatrial.base.errors import BadInput
from seatrial.base.tables import shown, table
from seatrial.cli import command
from seatrial.evidence.writer import Evidence, Recorded
from seatrial.gate import wait_for_idle
from seatrial.probes import probing
from seatrial.probes.needle_cell import MIN_TIMED_TOKENS, NeedleCell, NeedleWork, probe_cell
from seatrial.probes.needles import VARIANTS
from seatrial.probes.target import Target

MULTI_VALUE_TOKENS = 48


@dataclass
class NeedleProbe(Recorded):
    cells: list[NeedleCell]

    def text(self) -> str:
        columns = ["tokens", "prompt_tokens", "depth", "variant", "recalled", "cold", "clean", "ttft_s", "decode_tps"]
        rows = [
            [
                *(getattr(cell, name) for name in columns),
                " ".join(shown(r.decode_tps) for r in cell.repeats),
                cell.wall_s,
            ]
            for cell in self.cells
        ]
        return f"{table([*columns, 'repeats_tps', 'wall_s'], rows)}\n{super().text()}"


def needle_probe(
    target: Target, grid: Sequence[NeedleWork], *, wait: bool = True, config: str = "", history: Path | None = None
) -> NeedleProbe:
    for work in grid:
        target.room(work.tokens, work.gen_tokens)
        if work.variant == "multi-value" and work.gen_tokens < MULTI_VALUE_TOKENS:
            raise BadInput(f"Four codes need --gen-tokens of {MULTI_VALUE_TOKENS} or more.")
    cells = []
    with Evidence("needle", target.model.id) as evidence:
        if wait:
            wait_for_idle(target.metrics_url)
        for number, work in enumerate(grid, 1):
            with evidence.step("needle", f"{number} of {len(grid)}"), Elapsed(work.name):
                cells.append(probe_cell(target, work, wait=wait))
                evidence.add_check(cells[-1].finding().named(work.name))
            probing.record(
                target, [{"workload": {"probe": "needle", **asdict(work)}, **asdict(cells[-1])}], config, history
            )
        recalled = sum(cell.recalled is True for cell in cells)
        return NeedleProbe(**vars(evidence.finish(f"Recalled {recalled} of {len(cells)}.")), cells=cells)


def lengths(target: Target, asked: Sequence[int | str] | None, gen_tokens: int) -> list[int]:
    """Return the prompt lengths. `max` is the longest that fits. The default is 1000, 4000 and so on, up to that."""
    most = target.largest_prompt(gen_tokens)
    if most is None and (asked is None or "max" in asked):
        raise BadInput(f"{target.model.id} does not report its window. Give --tokens as numbers.")
    if asked is None:
        asked = [*itertools.takewhile(lambda size: size < (most or 0), (1000 * 4**i for i in itertools.count())), "max"]
    return [(most or 0) if size == "max" else int(size) for size in asked]


def make_parser() -> argparse.ArgumentParser:
    parser, number, listed = probing.parser(__doc__), command.number, command.listed
    size = number(int, 1)
    parser.add_argument(
        "--tokens",
        type=listed(lambda text: text if text == "max" else size(text)),
        help="Prompt lengths, or `max`. Default: from 1000 up to the window.",
    )
    parser.add_argument("--depths", type=listed(number(float, 0, 1)), default=[0.5], help="0 is the start, 1 the end.")
    parser.add_argument(
        "--variant", choices=VARIANTS, default="single", help=f"{', '.join(VARIANTS)}. Default: %(default)s."
    )
    parser.add_argument(
        "--gen-tokens", type=number(int, MIN_TIMED_TOKENS), default=64, help="The reply's forced length."
    )
    parser.add_argument("--repeats", type=number(int, 0, 100), default=0, help="More decodes, on the warm prefix.")
    parser.add_argument(
        "--no-stream", action="store_true", help="Send plain requests, which give no TTFT or decode rate."
    )
    return parser


def main(argv: list[str] | None = None) -> int:
    args = make_parser().parse_args(argv)

    def job() -> NeedleProbe:
        target = probing.connect(args)
        cells = probing.grid(lengths(target, args.tokens, args.gen_tokens), args.depths)
        grid = [NeedleWork(*cell, args.variant, not args.no_stream, args.gen_tokens, args.repeats) for cell in cells]
        return needle_probe(target, grid, wait=not args.no_wait, config=args.config, history=args.history)

    return command.run(job, args.json)


if __name__ == "__main__":
    raise SystemExit(main())
