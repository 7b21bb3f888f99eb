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
from seatrial.base.errors import CouldNotRun, first_line


def install(spec: str, prefix: Path) -> str:
    """Install a package, given as `name [version [build]]`. Return the name, version and build that were chosen."""
    argv = runner.module_argv(__name__, spec, str(prefix))
    done = runner.outcome(argv, timeout_s=None, stderr=None)  # progress is drawn on stderr
    answer = done.stdout.strip().rpartition("\n")[2]
    if done.returncode == 0:
        return answer
    raise CouldNotRun(answer if done.returncode == CouldNotRun.exit_code else f"the installer exited {done.returncode}")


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
    exit_code = CouldNotRun.exit_code
    try:
        with FileLock(f"{prefix}.installing.lock"):  # this process outlives a parent that is killed, and its lock
            print(asyncio.run(_install(spec, prefix)), flush=True)
        exit_code = 0
    except Exception as error:  # rattler's errors share no narrower base
        print(first_line(error), flush=True)
    finally:
        os._exit(exit_code)


if __name__ == "__main__":
    _main(sys.argv[1], Path(sys.argv[2]))
