"""Imports run one way through the stages, private torch stays in `compat`, and torch is checked first."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

from fshard.compat.version import check_version

ROOT = Path(__file__).parents[2]
TREES = {path.relative_to(ROOT): ast.parse(path.read_bytes()) for path in (ROOT / "fshard").rglob("*.py")}

# Each may import only those before it.
ORDER = [
    *("errors", "compat", "trees", "ir", "capture", "manual", "optim", "kernels", "rules", "policy", "hf"),
    *("passes", "planner", "runtime", "runtime.ranks", "runtime.tensors", "runtime.calls"),
    *("runtime.generation", "io", "debug", "__init__"),
]


def stage_in(name):
    """The stage of a dotted name inside fshard."""
    parts = f"{name}.__init__".split(".")[1:]
    return next((stage for stage in (".".join(parts[:2]), parts[0]) if stage in ORDER), parts[0])


def stage_of(path):
    return stage_in(".".join(path.with_suffix("").parts))


def imports(path, tree):
    """The line and the dotted name of everything that a file imports, inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = path.parts[: -node.level] if node.level else ()
            module = ".".join(filter(None, (*package, node.module)))
            yield from ((node.lineno, f"{module}.{alias.name}") for alias in node.names)


def is_private_torch(name):
    first, *rest = name.split(".")
    private = any(part.startswith("_") and not part.endswith("__") for part in rest)
    return first == "torch" and private and rest[0] != "ops"  # ATen's own names may start with _


def test_every_module_has_a_place_in_the_order():
    assert {stage_of(path) for path in TREES} == set(ORDER)


def test_imports_run_one_way():
    backwards = [
        f"{path}:{line} imports {name}"
        for path, tree in TREES.items()
        for line, name in imports(path, tree)
        if name.partition(".")[0] == "fshard"
        and stage_in(name) not in ORDER[: ORDER.index(stage_of(path)) + 1]
    ]
    assert not backwards


def module_of(path):
    return ".".join(path.with_suffix("").parts).removesuffix(".__init__")


def import_cycle(trees):
    """Modules that import each other, if any. Imports in functions and those only for types count too."""
    modules = set(map(module_of, trees))
    needs = {module: set() for module in modules}
    for path, tree in trees.items():
        for _, name in imports(path, tree):
            needs[module_of(path)].add(name if name in modules else name.rpartition(".")[0])
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return set()


def test_no_modules_import_each_other():
    assert not import_cycle(TREES)


def test_a_cycle_through_an_import_for_types_is_found():
    sources = {"p/a.py": "from p import b", "p/b.py": "if TYPE_CHECKING:\n    from p.a import A"}
    assert import_cycle({Path(path): ast.parse(text) for path, text in sources.items()}) == {"p.a", "p.b"}


def test_private_torch_is_used_only_in_compat():
    def names(path, tree):
        yield from imports(path, tree)
        yield from ((n.lineno, ast.unparse(n)) for n in ast.walk(tree) if isinstance(n, ast.Attribute))

    uses = [
        f"{path}:{line} uses {name}"
        for path, tree in TREES.items()
        if stage_of(path) != "compat"
        for line, name in names(path, tree)
        if is_private_torch(name)
    ]
    assert not uses


@pytest.mark.parametrize("version", ["2.11.0", "2.13.0+cpu", "2.14.1", "2.14.0a0+git1234567"])
def test_a_supported_torch_passes_quietly(version):
    check_version(version)


@pytest.mark.parametrize("version", ["2.15.0.dev20270101", "3.0.0"])
def test_a_newer_torch_gets_a_warning(version):
    with pytest.warns(RuntimeWarning, match=f"2.11 to 2.14, but this is torch {version}"):
        check_version(version)


def python(code):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300, check=False)


@pytest.mark.parametrize("version", ["1.13.1", "2.9.1", "2.10.0+cu128"])
def test_an_older_torch_is_refused_before_any_of_it_is_used(version):
    stub = f"import sys, types; sys.modules['torch'] = types.SimpleNamespace(__version__={version!r})"
    message = f"ImportError: fshard supports torch 2.11 to 2.14, but this is torch {version}."
    assert message in python(f"{stub}; import fshard").stderr
