"""The heavy libraries that only some commands need."""

from importlib.util import find_spec

from seatrial.base.errors import CouldNotRun


def require(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        fix = f"run `pip install -e '.[{extra}]'`. If pipx installed it, run `pipx install --force '.[{extra}]'`"
        raise CouldNotRun(f"This needs {', '.join(missing)}. In Seatrial's clone, {fix}.")
