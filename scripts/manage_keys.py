"""Add, list or remove the gateway's named keys. A change needs no restart.

python scripts/manage_keys.py add --name laptop
"""

from contextlib import suppress
from dataclasses import dataclass

from seatrial.base import paths
from seatrial.base.console import say
from seatrial.base.errors import BadInput, SeatrialError
from seatrial.base.secrets import API_KEY, api_key
from seatrial.base.tables import table
from seatrial.box.keys import add_key, named_keys, remove_key
from seatrial.box.state import load_state
from seatrial.cli import command
from seatrial.render.store import load_release


@dataclass
class AddedKey(command.Result):
    name: str
    key: str

    def text(self) -> str:
        return self.key


@dataclass
class KeyList(command.Result):
    keys: list[dict[str, str]]

    def text(self) -> str:
        rows = [[key["name"], f"{key['created'][:19]}Z"] for key in self.keys]
        return table(["name", "created"], rows) if rows else "There is no named key."


def add(name: str) -> AddedKey:
    is_first = not paths.keys_file().exists()
    added = AddedKey(name, add_key(name))
    say(f"This is the key named {name}. It is not shown again.")
    since = "From now on"
    with suppress(SeatrialError):
        if (live := load_state().live) and not load_release(live).has_routes_file:
            say("Warning: the live gateway is from an earlier Seatrial. Named keys work after the next rollout.")
            since = "From then on"
    if is_first and not api_key():
        say(f"{since}, the gateway refuses a request that has no key.")
    return added


def show() -> KeyList:
    return KeyList([{"name": key.name, "created": key.created} for key in named_keys()])


def remove(name: str) -> KeyList:
    if not name:
        raise BadInput("--name: name the key to remove. `seatrial keys.list` shows them.")
    remove_key(name)
    say(f"The key named {name} no longer works.")
    if not (left := show()).keys:
        say(f"The gateway still asks for a key. To ask only for {API_KEY}, if that is set, delete {paths.keys_file()}.")
    return left


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__, "name")
    parser.add_argument("action", choices=["add", "list", "remove"])
    args = parser.parse_args(argv)
    jobs = {"add": lambda: add(args.name), "list": show, "remove": lambda: remove(args.name)}
    return command.run(jobs[args.action], args.json)


if __name__ == "__main__":
    raise SystemExit(main())
