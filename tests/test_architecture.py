"""Imports point one way, the front door is light, and the packaging names the whole tree."""

import ast
import importlib.util
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {"ir": set(), "passes": {"ir"}, "runtime": {"ir"}, "frontend": {"ir", "passes", "runtime"}}
LOADED_ON_FIRST_USE = {"jax", "jaxlib", "llvmlite", "scipy", "networkx", "rich", "graphviz"}
OURS_THAT_LOAD_THEM = {"jax_bridge", "compare", "native"}
SOURCES = sorted(path.relative_to(ROOT) for folder in MAY_IMPORT for path in (ROOT / folder).rglob("*.py"))


def imports(tree, path):
    """The full name of each import below `tree`."""
    package = ".".join(["minormajor", *path.parent.parts])
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            for alias in node.names:
                name = "." * level + ".".join(filter(None, [module, alias.name]))
                assert not name.startswith("minormajor"), f"{path} imports {name}, and not relatively"
                yield importlib.util.resolve_name(name, package).split(".")


@pytest.fixture(scope="module")
def trees():
    return {path: ast.parse((ROOT / path).read_text(encoding="utf-8")) for path in SOURCES}


def test_imports_point_one_way(trees):
    for path, tree in trees.items():
        used = {name[1] for name in imports(tree, path) if name[0] == "minormajor"}
        assert used <= {path.parts[0], *MAY_IMPORT[path.parts[0]]}, path


def test_no_import_hides_in_a_function_but_to_load_a_heavy_library_late(trees):
    hidden = [
        f"{path}: {'.'.join(name)}"
        for path, tree in trees.items()
        for function in ast.walk(tree)
        if isinstance(function, ast.FunctionDef)
        for name in imports(function, path)
        if name[0] not in LOADED_ON_FIRST_USE and not OURS_THAT_LOAD_THEM & set(name)
    ]
    assert not hidden


def test_no_file_passes_500_lines():
    assert not [path for path in SOURCES if len((ROOT / path).read_bytes().splitlines()) > 500]


def test_the_package_list_matches_the_tree():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {"minormajor", *(".".join(["minormajor", *path.parent.parts]) for path in SOURCES)}
    assert all((ROOT / path.parent / "__init__.py").exists() for path in SOURCES)
    assert not (ROOT / "numpy.py").exists()


def test_importing_and_a_first_call_load_nothing_heavy(tmp_path):
    script = "import sys, minormajor as mm; mm.jit(lambda x: x * 2)(mm.numpy.ones(3)); print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True, text=True)
    assert not {*LOADED_ON_FIRST_USE, "numpy.ma"} & set(output.stdout.split())
