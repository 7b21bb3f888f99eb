"""Installing a package from conda-forge, in a process of its own.

rattler's threads outlive its calls, and one that is still at work when Python shuts down crashes the process. So only
this module's child process loads rattler, and it exits without shutting Python down.
"""

import asyncio
import os
import sys
from pathlib import Path

from filelock import FileLock

from seatrial.base import paths, runner
from seatrial.base.errors import CouldNotRun


def install(spec: str, prefix: Path) -> str:
    """Install a package, given as `name [version [build]]`. Return the name, version and build that were chosen."""
    argv: list[str | Path] = [sys.executable, "-m", __name__, spec, prefix]
    done = runner.outcome(argv, timeout_s=None, stderr=None)  # progress is drawn on stderr
    answer = done.stdout.strip().partition("\n")[0]
    if done.returncode:
        raise CouldNotRun(answer or f"the installer exited {done.returncode}")
    return answer


async def _install(spec: str, prefix: Path) -> str:
    import rattler

    downloads = paths.cache() / "conda"
    gateway = rattler.Gateway(cache_dir=downloads / "repodata")
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [spec], gateway=gateway, virtual_packages=machine)
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=sys.stderr.isatty())
    name = spec.split()[0]
    record = next(record for record in records if record.name.normalized == name)
    return f"{name} {record.version} {record.build}"


def _main(spec: str, prefix: Path) -> None:
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{prefix}.lock"):  # held here, since this process outlives a parent that is killed
            answer, exit_code = asyncio.run(_install(spec, prefix)), 0
    except Exception as error:  # rattler's errors share no narrower base
        answer, exit_code = str(error), 1
    print(answer, flush=True)
    os._exit(exit_code)


if __name__ == "__main__":
    _main(sys.argv[1], Path(sys.argv[2]))
