"""Splitting shell text into commands and words, as people paste it. Nothing is run."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from seatrial.base.errors import BadInput
from seatrial.init.variables import NAME, Variables, closing, placeholder

OPEN_QUOTE = "a quote in its command is never closed."
ASSIGNMENT = re.compile(rf"({NAME})=(.*)", re.DOTALL)
TESTS = ("[", "[[", "test", "!", "grep", "command", "which", "type", "nvidia-smi")
SCRIPT_FOLDER = "$(dirname $0)"  # the variable that holds it
LOGIC = "it has shell logic ({}), and nothing is run. Give the server's command alone."
KEYWORDS = ("if", "for", "while", "until", "case", "function", "{", "eval")
FENCE_OR_PROMPT = re.compile(r"(?m)^[ \t]*(```\w*[ \t]*$|\$ )")
# Between two words. A line that starts with a flag continues the command, even if its backslash was lost.
GAP = re.compile(
    r"""[^\S\n]+ | \\[^\S\n]*(\#.*)?\n | \\(?=[^\S\n]|\Z) | [`^][^\S\n]*\n | `\#[^`\n]*` | \#.*""",
    re.VERBOSE,
)
LINE_BREAKS = re.compile(r"(\n[^\S\n]*(#.*)?)+")
TOKEN = re.compile(
    r"""(?P<end>&&|\|\||\|&|;|&(?!>)|\|)
      | (?P<sample><[A-Za-z][\w ./-]{0,60}>)
      | (?P<logic><<|[()])
      | (?P<redirection>(&>>?|>>?|<)[^\S\n]*(&[\d-]|"[^"]*"|'[^']*'|(\$\([^)]*\)|[^\s;&|])+)?)
      | '(?P<single>[^']*)'
      | \\(?P<escaped>[\s\S])
      | (?P<plain>[^\s'"\\$`;&|<>()]+)""",
    re.VERBOSE,
)
IN_QUOTES = re.compile(r"""\\(?P<escaped>[$`"\\\n])|(?P<plain>[^$`"\\]+|\\)""")
STREAM_NUMBER = re.compile(r"\d(?=>)")
TYPOGRAPHY = re.compile(r"(^|=)[\u2018\u2019\u201c\u201d]|^-?[\u2010-\u2015\u2212]")


def split_words(text: str) -> list[str]:
    """Split a command that no shell reads, as Compose and llama-swap do: quotes count, and nothing is expanded."""
    try:
        return shlex.split(re.sub(r"(?m)^[ \t]*#.*$|\\[ \t]*$", " ", text))
    except ValueError:
        raise BadInput(OPEN_QUOTE) from None


@dataclass(frozen=True)
class ShellCommand:
    words: list[str]
    is_redirected: bool
    is_conditional: bool  # it follows `||`, or a test and `&&`


def commands(text: str, variables: Variables) -> Iterator[ShellCommand]:
    """Yield each command. A variable that the caller sets after one command counts in the next."""
    scanner = _Scanner(FENCE_OR_PROMPT.sub("", re.sub(r"\r\n?", "\n", text)), variables)
    is_conditional = False
    while scanner.at < len(scanner.text):
        words, is_redirected, end = scanner.command()
        if words and words[0] in KEYWORDS:
            raise BadInput(LOGIC.format(f"`{words[0]}`"))
        if words:
            yield ShellCommand(words, is_redirected, is_conditional)
            is_conditional = end == "||" or (end == "&&" and (is_conditional or words[0] in TESTS))


class _Scanner:
    def __init__(self, text: str, variables: Variables) -> None:
        self.text, self.variables, self.at = text, variables, 0
        self.words: list[str] = []
        self.parts: list[str] = []  # of the word in progress

    def command(self) -> tuple[list[str], bool, str]:
        """Return the next command's words, whether it is redirected, and the operator that ends it."""
        self.words, is_redirected, end = [], False, ""
        while self.at < len(self.text):
            char = self.text[self.at]
            if char.isspace():
                self._end_word()
            if not self.parts and (self._skip(GAP) or self._skip(STREAM_NUMBER)):
                continue
            if self._skip(LINE_BREAKS):
                if not self.text.startswith("-", self.at):
                    break
            elif char == '"':
                self._double_quoted()
            elif char in "$`":
                self._unquoted_expansion()
            elif not (token := self._skip(TOKEN)):
                raise BadInput(OPEN_QUOTE)
            elif end := token["end"] or "":
                break
            elif token["logic"]:
                raise BadInput(LOGIC.format(f"`{token[0]}`"))
            elif token["redirection"]:
                self._end_word()
                is_redirected = True
            else:
                self._add(token)
        self._end_word()
        return self.words, is_redirected, end

    def _skip(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found

    def _add(self, token: re.Match[str]) -> None:
        if token["plain"] and TYPOGRAPHY.search(token[0]):
            raise BadInput("it has a curly quote or a long dash, as web pages make them. Type ' or -- there instead.")
        if token["escaped"] and token["escaped"].isspace() and re.compile(r"\s*-").match(self.text, self.at):
            self._end_word()  # a line's backslash, with no space before it
        elif token["escaped"] != "\n":
            self.parts.append(placeholder(token[0]) if token["sample"] else token[token.lastgroup or 0])

    def _end_word(self) -> None:
        if self.parts:
            self.words.append("".join(self.parts))
            self.parts = []

    def _double_quoted(self) -> None:
        self.at += 1
        self.parts.append("")
        while not self.text.startswith('"', self.at):
            if self.at == len(self.text):
                raise BadInput(OPEN_QUOTE)
            found = self._skip(IN_QUOTES)
            self.parts.append(found["plain"] or found["escaped"].strip("\n") if found else self._expansion())
        self.at += 1

    def _unquoted_expansion(self) -> None:
        is_assignment = self.parts and ASSIGNMENT.match(self.parts[0])
        value = self._expansion()
        for at, piece in enumerate([value] if is_assignment else re.split(r"\s+", value)):
            if at:
                self._end_word()
            self.parts += [piece] if piece else []

    def _expansion(self) -> str:
        """Read what starts with a dollar sign or a backtick. The output of a command is never known."""
        start = self.at
        if self.text.startswith("$(", start):
            self.at = closing(self.text, start + 1, "()")
        elif self.text.startswith("`", start):
            self.at = self.text.find("`", start + 1) + 1
            if not self.at:
                raise BadInput("a backtick in its command is never closed.")
        elif self._skip(re.compile(r"\$[\d@*#?!$]")):
            return placeholder(self.text[start : self.at])
        elif self.text.startswith("$'", start) and self.text.count('"', 0, start) % 2 == 0:
            raise BadInput(LOGIC.format("`$'...'`"))
        else:
            value, self.at = self.variables.reference(self.text, start)
            return value
        inner = self.text[start : self.at]
        if re.search(r"dirname.*(\$\{?0|BASH_SOURCE)", inner) and "/" not in inner.replace("/dev/null", ""):
            return self.variables.required(SCRIPT_FOLDER)
        program = [*inner.strip("$(`)").split(), ""][0]
        return self.variables.required("PWD") if program == "pwd" else placeholder(f"$({program})")
