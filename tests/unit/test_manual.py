"""The manual names every command, flag, key and variable, and its links lead somewhere."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest

from seatrial import tasks

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]}
SOURCE = (
    "\n".join(path.read_text() for folder in ("lib/seatrial", "scripts") for path in (ROOT / folder).rglob("*.py"))
    + (ROOT / "tasks.py").read_text()
)
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
FENCED = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
PAGES_OF_KEYS = {
    "shape": ("shapes", "kubernetes", "workers", "tuning"),
    "board": ("shapes",),
    "target": ("fleet", "runpod", "railway", "waves"),
}


def listed_flags(section):
    """Return the flags in each row of that part of commands.md, by the name that starts the row."""
    text = PAGES[DOCS / "commands.md"].partition(f"# {section}\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| \[?`([\w.]+)`.*\|(.*)\|$", text, re.MULTILINE)
    return {name: {"--json", *FLAG.findall(flags)} for name, flags in rows}


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", FENCED.sub("", PAGES[page]), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_each_command_is_listed_with_exactly_its_flags(monkeypatch):
    flags = {}
    for name in tasks.namespace.task_names:
        monkeypatch.setattr(sys, "argv", ["seatrial", name])  # a script's task has flags only when it is named
        flags[name] = {f"--{argument.names[0]}" for argument in tasks.namespace[name].get_arguments()}
    assert listed_flags("Commands") == flags


@pytest.mark.parametrize("script", listed_flags("Scripts"))
def test_each_script_is_listed_with_exactly_its_flags(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "scripts" / f"{script}.py"), run_name="__main__")
    options = re.findall(r"^  (--.*?)(?:  |$)", capsys.readouterr().out, re.MULTILINE)
    assert listed_flags("Scripts")[script] == {"--json", *FLAG.findall(" ".join(options))}


def test_the_examples_use_listed_commands_and_flags():
    listed = listed_flags("Commands") | listed_flags("Scripts")
    text = re.sub(r'"[^"\n]*"| -- .*', "", "\n".join(PAGES.values()))  # these hold another program's flags
    examples = re.findall(
        r"(?:^ *|`)(?:seatrial |invoke |python -m seatrial\.scripts\.)([a-z][\w.]*)([^`#|\n]*)", text, re.MULTILINE
    )
    assert len(examples) > 100
    unknown = [(name, rest) for name, rest in examples if name not in listed or set(FLAG.findall(rest)) - listed[name]]
    assert unknown == []


@pytest.mark.parametrize("kind", PAGES_OF_KEYS)
def test_each_key_is_described(kind):
    schema = json.loads((DOCS / "schemas" / f"{kind}.json").read_text())  # test_schemas.py keeps it current
    keys = {key for table in (schema, *schema.get("$defs", {}).values()) for key in table.get("properties", {})}
    prose = FENCED.sub("", "\n".join(PAGES[DOCS / f"{page}.md"] for page in PAGES_OF_KEYS[kind]))
    assert keys - set(re.findall(r"\w+", " ".join(re.findall(r"`(.+?)`", prose)))) == set()


def test_exactly_the_variables_of_the_source_are_listed():
    variable = re.compile(r"SEATRIAL_[A-Z_]+")
    assert set(variable.findall(PAGES[DOCS / "commands.md"])) == set(variable.findall(SOURCE))


def test_each_relative_link_leads_to_a_file_and_its_heading():
    dead = []
    for page, text in PAGES.items():
        for link in re.findall(r"\]\((?!https?:)(.+?)\)", FENCED.sub("", text)):
            name, _, anchor = link.partition("#")
            target = (page.parent / name).resolve() if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                dead.append(f"{page.name}: {link}")
    assert dead == []


def test_the_readme_links_to_each_page_and_the_source_names_no_other():
    pages = {f"docs/{path.name}" for path in DOCS.glob("*.md")}
    named = re.compile(r"docs/[\w-]+\.md")
    assert set(named.findall(PAGES[ROOT / "README.md"])) == pages
    assert set(named.findall(SOURCE)) <= pages
