"""The `keys.*` tasks: the gateway's named keys."""

from seatrial.cli.command import Result
from seatrial.cli.pipeline import pipeline


@pipeline
def keys_add(name: str = "") -> Result:
    """Make a key for the gateway, and show it once. It works at once."""
    from seatrial.scripts.manage_keys import add

    return add(name)


@pipeline
def keys_list() -> Result:
    """List the names of the gateway's keys."""
    from seatrial.scripts.manage_keys import show

    return show()


@pipeline
def keys_remove(name: str = "") -> Result:
    """Revoke a key. Its next request is refused."""
    from seatrial.scripts.manage_keys import remove

    return remove(name)
