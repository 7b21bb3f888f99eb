"""An hour in the life of a box, as processes and under Compose at once. SOAK_MINUTES and SOAK_SEED change the run."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from bench.handover import require_docker
from bench.measure import at_most
from bench.soak.run import soak

RUNTIME_NAMES = ("process", "compose")
MINUTES, SEED = float(os.environ.get("SOAK_MINUTES", 60)), int(os.environ.get("SOAK_SEED", 1))
SLOWEST_S = 180  # a lane on demand sleeps through a whole rollout, and then through its restore
MEMORY_NOISE_MIB = 1  # Python takes memory from the system in arenas of this size


def an_hour_of_changes_and_kills():
    """Four lanes, two of them on demand in the room of one. Two run SmolLM2-135M on llama.cpp, and two are scripted.
    Each has two clients that never retry. A seeded operator rolls out sound and broken releases, rolls back, tunes,
    restarts, changes the clients' key and prunes. At random it sends SIGKILL to a lane, the gateway, the watcher or the
    command, and only the watcher is started again for it. Each reply shows which release wrote it. After 35% of the
    time the gateway and the watcher are spared, and after 60% no release goes live, since that gives the watcher a new
    program. Their growth is read at rest: the gateway's over the last 60%, and the watcher's over the last 20%."""
    require_docker()
    with ProcessPoolExecutor(len(RUNTIME_NAMES), get_context("spawn")) as pool:
        runs = {runtime: pool.submit(soak, runtime, SEED, MINUTES) for runtime in RUNTIME_NAMES}
    for runtime, run in runs.items():
        yield from judged(runtime, run.result())


def judged(runtime, report):
    def none_of(name, label, found, sentence, **figures):
        label, figures = f"{label}: {runtime}", figures | {"first": [*map(str, found[:10])]}
        return at_most(f"{runtime}.{name}", label, len(found), 0, sentence, **figures)

    requests, done = report.requests, report.done
    yield none_of(
        "unaccepted",
        "Answers from a release that was not live",
        requests.unaccepted,
        "{value} of {requests:,} (target: {target}), in {minutes:.0f} minutes of {commands} commands and {kills} kills",
        requests=requests.count,
        minutes=report.minutes,
        seed=SEED,
        commands=sum(count for name, count in done.items() if not name.startswith("kill")),
        kills=sum(count for name, count in done.items() if name.startswith("kill")),
        done=done,
        adoptions=report.adoptions,
    )
    yield none_of(
        "failed",
        "Failed requests that no kill explains",
        requests.failed,
        "{value} (target: {target}). {cut} were in flight on what was killed, and {refused} found no gateway in the "
        "{longest_s:.1f} s or less after it was killed",
        cut=requests.cut,
        refused=requests.refused,
        longest_s=report.longest_outage_s,
    )
    yield none_of(
        "faults",
        "Wrong outcomes of commands, and faults that did not heal",
        report.faults,
        "{value} (target: {target})",
    )
    yield at_most(
        f"{runtime}.slowest",
        f"Slowest request, outside tuning runs: {runtime}",
        report.slowest_s,
        SLOWEST_S,
        "{value:.0f} s (target: at most {target})",
    )
    yield none_of("strays", "Stray processes", report.strays, "{value} (target: {target})")
    for name, (before, after) in report.usage.items():
        yield at_most(
            f"{runtime}.{name}.memory",
            f"Growth of the {name}'s memory: {runtime}",
            after.mib - before.mib,
            MEMORY_NOISE_MIB,
            "{value:.2f} MiB (target: at most {target}), to {mib:.1f}",
            mib=after.mib,
        )
        yield at_most(
            f"{runtime}.{name}.files",
            f"Growth of the {name}'s open files: {runtime}",
            after.files - before.files,
            0,
            "{value} (target: {target}), to {files}",
            files=after.files,
        )


BENCHMARKS = [an_hour_of_changes_and_kills]
