"""Imports point one way, the front door is light, and the packaging names the whole tree."""

import ast
import collections
import graphlib
import importlib.util
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {"ir": set(), "passes": {"ir"}, "runtime": {"ir"}, "frontend": {"ir", "passes", "runtime"}}
# Inside each of those folders, lowest first. An entry may import from its own and from the layers before it.
LAYERS = {
    "ir": "support; types; values; signatures; core; ops; plan; program; syntax; expansions module verifier; text",
    "passes": "cleanup dumps targets; lower layouts fusion buffers partitioning sizes; tiles; pipeline",
    "runtime": "host; numpy llvm; loops; codegen; products; library linalg; native; xla export",
    "frontend": (
        "arrays optimizing rendering real_xla; bridge; user_ops; lax; numpy; jit; "
        "delegation takeover plugin subjects accuracy; diagnose compare explain profile export; check; scripts; cli"
    ),
}
GROUPS = {"graphs", "jax", "reports"}  # folders of `frontend` that only gather others, which are the layers
MOST_ENTRIES = 18
LOADED_ON_FIRST_USE = {"jax", "jaxlib", "llvmlite", "scipy", "networkx", "rich", "graphviz", "platformdirs"}
OURS_THAT_LOAD_THEM = {
    "scripts",
    "engine",
    "export",
    "bridge",
    "takeover",
    "delegation",
    "compare",
    "native",
    "profile",
    "stored",
    "jax_calls",
}
TYPE_NAMES_USED_TWICE = (
    "Load",  # a statement of the loop IR, and a public record of `explain`
    "Value",  # what an op takes in a trace, and what an instruction takes in LLVM
)
# By folder of `runtime`, the files that may write LLVM IR. Prefer a graph rewrite or the loop IR to a new entry.
WRITE_LLVM = {
    "codegen": "accesses emitter lanes launcher tables",
    "export": "entry sizes threads",
    "library": "quicksort",
    "llvm": "conversions cpu elementary elementwise interleaved primitives regions structs",
    "native": "calls clock emitter pool trips",
    "products": "elements gemm gemm_kernels gemm_tasks limits",
    "xla": "handler interrupts",
}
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


def imported_files(tree, path):
    for name in imports(tree, path):
        stems = [Path(*name[1:end]) for end in (len(name), len(name) - 1) if name[0] == "minormajor" and end > 1]
        candidates = (file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py"))
        if found := next((file for file in candidates if file in SOURCES), None):
            yield found


def test_imports_follow_the_layers_inside_each_folder(trees):
    heights = {
        (folder, entry): height
        for folder, layers in LAYERS.items()
        for height, layer in enumerate(layers.split(";"))
        for entry in layer.split()
    }
    entry_of = {path: (path.parts[0], Path(path.parts[1 + (path.parts[1] in GROUPS)]).stem) for path in SOURCES}
    assert heights.keys() == {entry for entry in entry_of.values() if entry[1] != "__init__"}
    wrong = [
        f"{path} imports {used}"
        for path, tree in trees.items()
        for used in imported_files(tree, path)
        if used.parts[0] == path.parts[0] and entry_of[used] != entry_of[path]
        if heights[entry_of[used]] >= heights[entry_of[path]]
    ]
    assert not wrong


def test_there_is_no_import_circle_even_inside_functions_or_for_types(trees):
    graph = {path: set(imported_files(tree, path)) - {path} for path, tree in trees.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_folders_are_small_and_the_tests_mirror_them():
    files = [path.relative_to(ROOT) for folder in (*MAY_IMPORT, "tests") for path in (ROOT / folder).rglob("*.py")]
    for folder in {path.parent for path in files}:
        entries = [entry for entry in (ROOT / folder).iterdir() if entry.name != "__pycache__"]
        assert len(entries) <= MOST_ENTRIES, folder
        assert len({entry.stem for entry in entries}) == len(entries), f"{folder} has a file named as a folder is"
        mirrored = folder.relative_to("tests") if folder.parts[0] == "tests" else folder
        assert folder == Path("tests/support") or ((ROOT / mirrored).is_dir() and len(mirrored.parts) <= 3), folder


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


def test_only_the_listed_files_write_llvm(trees):
    writers = {Path("runtime", folder, f"{name}.py") for folder, names in WRITE_LLVM.items() for name in names.split()}
    writer = Path("runtime/llvm/writer.py")
    import_it = {path for path, tree in trees.items() if writer in imported_files(tree, path)}
    reach_a_function = {
        path
        for path, tree in trees.items()
        if any(isinstance(node, ast.Attribute) and node.attr == "f" for node in ast.walk(tree))
    }
    assert import_it | reach_a_function == writers
    assert len(writers) < 30


def test_no_file_passes_500_lines():
    assert not [path for path in SOURCES if len((ROOT / path).read_bytes().splitlines()) > 500]


def test_the_package_list_matches_the_tree():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    packages = {"minormajor", *(".".join(["minormajor", *path.parent.parts]) for path in SOURCES)}
    assert set(listed) == packages - {"minormajor.frontend.jax.plugin"} | {"minormajor_jax_plugin"}
    assert all((ROOT / path.parent / "__init__.py").exists() for path in SOURCES)
    assert not (ROOT / "numpy.py").exists()


def test_importing_and_a_first_call_load_nothing_heavy(tmp_path):
    script = "import sys, minormajor as mm; mm.jit(lambda x: x * 2)(mm.numpy.ones(3)); print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True, text=True)
    assert not {*LOADED_ON_FIRST_USE, "numpy.ma", "minormajor.frontend.reports"} & set(output.stdout.split())


def type_names(tree):
    """Those of classes, and of aliases and type variables at the top level, with no leading underscore."""
    classes = [node.name for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    assignments = [node for node in tree.body if isinstance(node, ast.Assign | ast.AnnAssign)]
    targets = [target for node in assignments for target in getattr(node, "targets", None) or [node.target]]
    names = [name.lstrip("_") for name in classes + [target.id for target in targets if isinstance(target, ast.Name)]]
    return [name for name in names if name[:1].isupper() and not name.isupper()]


def test_a_type_name_has_one_meaning(trees):
    counts = collections.Counter(name for tree in trees.values() for name in type_names(tree))
    assert {name: count for name, count in counts.items() if count > 1} == dict.fromkeys(TYPE_NAMES_USED_TWICE, 2)
