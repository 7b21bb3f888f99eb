"""What a script's own commands change for those after them: its variables and its folder."""

import re
from dataclasses import replace
from pathlib import PurePosixPath

from seatrial.base.errors import BadInput
from seatrial.init.launch import ProgramLaunch, absolute
from seatrial.init.shell import LOGIC, ShellCommand
from seatrial.init.variables import NAME, Variables

SETTING = re.compile(rf"({NAME})(\+?)=(.*)", re.DOTALL)
DECLARATIONS = ("export", "readonly", "declare", "typeset", "local")


class ShellState:
    def __init__(self, launch: ProgramLaunch, variables: Variables) -> None:
        self.launch, self.variables = launch, variables
        self.exported, self.exports_all = set(launch.env), False
        variables.own |= launch.env

    def launch_of(self, words: list[str]) -> ProgramLaunch:
        env = {name: self.variables.required(name) for name in sorted(self.exported)}
        container = self.launch.container and replace(self.launch.container, has_own_entrypoint=True)
        return replace(self.launch, words=words, env=env, container=container)

    def apply(self, command: ShellCommand) -> bool:
        """Follow a command that only changes the shell. Return False for any other."""
        program, *rest = words = command.words
        are_settings = all(map(SETTING.fullmatch, words))
        if not (are_settings or program in (*DECLARATIONS, "unset", "set", "cd", ":")):
            return False
        if command.is_conditional:
            raise BadInput(LOGIC.format("a setting that depends on a test"))
        if are_settings or program in DECLARATIONS:
            self._set(words if are_settings else rest, exports=program == "export" or "-x" in rest)
        elif program == "unset":
            self.exported -= set(rest)
            self.variables.own |= dict.fromkeys(rest)
        elif program == "set" and (switches := re.findall(r"([-+])(?:[a-z]*a[a-z]*\b|o allexport)", " ".join(rest))):
            self.exports_all = switches[-1] == "-"
        elif program == "cd":
            self._change_folder(rest[-1] if rest else "~")
        return True

    def _set(self, words: list[str], *, exports: bool) -> None:
        for word in words:
            if setting := SETTING.fullmatch(word):
                name, adds, value = setting.groups()
                self.variables.own[name] = ((self.variables.get(name) or "") if adds else "") + value
            if (exports or self.exports_all) and not word.startswith("-"):
                self.exported.add(setting[1] if setting else word)

    def _change_folder(self, path: str) -> None:
        if container := self.launch.container:
            moved = replace(container, workdir=str(PurePosixPath(container.workdir, path)))
            self.launch = replace(self.launch, container=moved)
        else:
            self.launch = replace(self.launch, folder=absolute(self.launch.folder, path))
            self.variables.own["PWD"] = str(self.launch.folder)
