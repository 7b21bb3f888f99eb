"""The rules of the layout that import-linter does not check."""

import ast
import functools
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

from seatrial.checks import lane_checks
from seatrial.engines import ENGINES
from seatrial.moves import MOVES
from seatrial.runtimes import RUNTIMES
from seatrial.spec.task_kinds import TASK_KINDS

LIBRARY = Path(__file__).parents[2] / "lib" / "seatrial"


@functools.cache
def trees():
    return {
        str(path.relative_to(LIBRARY).with_suffix("")).replace("/", "."): ast.parse(path.read_text())
        for path in [*LIBRARY.glob("*.py"), *LIBRARY.glob("*/*.py")]
    }


@functools.cache
def all_nodes():
    return [(module, node) for module, tree in trees().items() for node in ast.walk(tree)]


def nodes(kind):
    return [(module, node) for module, node in all_nodes() if isinstance(node, kind)]


def test_few_modules_are_flat_and_each_module_and_package_says_what_it_holds():
    assert len([module for module in trees() if "." not in module]) <= 10
    assert [module for module, tree in trees().items() if not ast.get_docstring(tree)] == []


def test_no_two_classes_share_a_name():
    counts = Counter(node.name for _, node in nodes(ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_a_script_imports_from_another_only_its_own_function():
    imports = [(node, alias) for module, node in nodes(ast.ImportFrom) if "scripts." in module for alias in node.names]
    between_scripts = [f"{node.module}.{alias.name}" for node, alias in imports if "scripts" in node.module]
    assert between_scripts
    assert [name for name in between_scripts if not re.fullmatch(r"seatrial\.scripts\.(\w+)\.\1", name)] == []


def test_the_source_imports_no_module_by_its_old_name():
    gone = {f"seatrial.{name}" for name in MOVES if name not in trees()}
    absolute = [node for _, node in nodes(ast.ImportFrom) if not node.level]
    imported = {node.module for node in absolute if node.module[9:] + ".__init__" not in trees()}
    imported |= {f"{node.module}.{alias.name}" for node in absolute for alias in node.names}
    assert imported & gone == set()


def test_only_engines_and_runtimes_compare_their_names_and_nothing_compares_a_task():
    names = {*ENGINES, *RUNTIMES, *TASK_KINDS}
    compared = [
        f"{module}:{node.lineno}"
        for module, node in nodes(ast.Compare)
        if not module.startswith(("engines.", "runtimes.", "gateway."))  # the gateway stands alone
        and any(isinstance(part, ast.Constant) and part.value in names for part in ast.walk(node))
    ]
    assert compared == []


def test_each_kind_of_task_has_its_check_and_names_real_engines():
    for kind in TASK_KINDS.values():
        assert callable(getattr(lane_checks, kind.check))
        assert kind.flags.keys() == (set() if kind.is_chat else ENGINES.keys())


def test_the_watcher_loads_no_heavy_library():
    """Each of these takes MiB that its limit of 45 has no room for."""
    program = "import sys, seatrial.scripts.watch_box; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"requests", "asyncio", "numpy", "prometheus_client", "filelock", "tomlkit", "rich"} & set(loaded) == set()
    assert {"ruamel.yaml", "seatrial.render.renderer"} & set(loaded) == set()
