"""A program that was written against the released Seatrial still finds every module, name and parameter."""

import ast
import dataclasses
import importlib
import importlib.util
import inspect
import json
import re

import pytest

from seatrial.moves import RENAMED_ARGUMENTS

RENAMED = set(re.findall(r"([\w.]+):(\w+)=", " ".join(RENAMED_ARGUMENTS.values())))


def public(body):
    for node in body:
        targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
        names = [part.id for target in targets if target for part in ast.walk(target) if isinstance(part, ast.Name)]
        for name in [node.name] if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) else names:
            if not name.startswith("_") or name == "__init__":
                yield name, node


def lost_parameters(node, function):
    function = getattr(function, "body", function)  # a task's
    if not (isinstance(node, ast.FunctionDef) and inspect.isfunction(function)):
        return []
    now = inspect.signature(function).parameters
    lost = [
        old.arg
        for old, new in zip(node.args.args, [*now, *[None] * len(node.args.args)], strict=False)
        if old.arg != new and (function.__qualname__, old.arg) not in RENAMED
    ]
    lost += [old.arg for old in node.args.kwonlyargs if old.arg not in now]
    added = list(now.values())[len(node.args.args) + len(node.args.kwonlyargs) :]
    return lost + [f"a new required {new.name}" for new in added if new.default is new.empty and "*" not in str(new)]


def lost_members(node, kind):
    fields = [*getattr(kind, "__dataclass_fields__", ()), *getattr(kind, "model_fields", ()), *kind.__annotations__]
    for name, member in public(node.body):
        if not (hasattr(kind, name) or name in fields):
            yield name
        else:
            yield from (f"{name}({lost})" for lost in lost_parameters(member, getattr(kind, name, None)))


def test_every_released_module_has_its_names_and_parameters(released):
    library, lost, checked = released / "lib", [], 0
    for path in [*library.glob("seatrial/*.py"), *library.glob("seatrial/*/*.py")]:
        name = ".".join(path.relative_to(library).with_suffix("").parts).removesuffix(".__init__")
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if error.name in ("torch", "peft", "accelerate", "transformers"):  # tests/ml runs this with them
                continue
            raise
        for old, node in public(ast.parse(path.read_text()).body):
            checked += 1
            if not hasattr(module, old):
                lost.append(f"{name}.{old}")
            elif isinstance(node, ast.ClassDef):
                lost += [f"{name}.{old}.{member}" for member in lost_members(node, getattr(module, old))]
            else:
                lost += [f"{name}.{old}({parameter})" for parameter in lost_parameters(node, getattr(module, old))]
    assert checked > 1000
    assert lost == []


def test_renamed_fields_and_parameters_work_under_their_old_names():
    from seatrial.ab.rule import Rule, judge
    from seatrial.preflight import require_files
    from seatrial.render import render_release
    from seatrial.scripts.run_rollout import Request
    from seatrial.shapefile import choose_shape

    source = dataclasses.replace(choose_shape("cpu"), kept={"a": b"1"})
    request = Request(render_release(source), kept=source.kept)
    assert request.kept == request.copied_files == {"a": b"1"}
    assert request.release.stamps == request.release.model_dump()["stamps"] == source.stamps == {}
    assert request.release.model_copy(update={"stamps": {"a": "b"}}).file_fingerprints == {"a": "b"}
    require_files(request.release, kept={})
    assert judge([], Rule(["a", "b"], ["x"]), gates={}).decision == "inconclusive"


def test_edits_to_a_record_are_stored():
    from seatrial.evidence import Evidence

    evidence = Evidence("mine", "name")
    evidence.record["arm"], evidence.record["versions"]["mine"], evidence.record["own"] = "a", "1", [2]
    evidence.add_versions({"other": "3"})
    stored = json.loads(evidence.finish("Done.").record.read_text())
    assert (stored["arm"], stored["own"], stored["outcome"]) == ("a", [2], "Done.")
    assert stored["versions"].items() >= {"mine": "1", "other": "3"}.items()


def test_a_name_that_never_existed_is_still_an_error():
    with pytest.raises(AttributeError):
        importlib.import_module("seatrial.render").nothing  # noqa: B018
    assert importlib.util.find_spec("seatrial.nothing") is None
