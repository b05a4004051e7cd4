"""Imports run one way through the package, so running a saved model needs none of the compiler."""

import ast
from pathlib import Path

import trtcompile

PACKAGE = Path(trtcompile.__file__).parent

#: A module belongs to the longest entry that names it, and imports only from there and below.
LAYERS = [
    "__main__",
    "cli",
    "__init__",
    # The compiler
    "frontend",
    "partition",
    "converters",
    "network",
    "lowering",
    "reference",
    # What loads, runs and measures a compiled model
    "diagnostics.profiler",
    "storage",
    "runtime",
    # What both build on
    "storage.kernels",
    "runtime.spec",
    "storage.cache",
    "storage.container",
    "diagnostics",
    "profiles",
    "options",
    "library",
    "errors",
]


def layer(module):
    owners = [name for name in LAYERS if f"{module}.".startswith(f"{name}.")]
    return LAYERS.index(max(owners, key=len, default="__init__"))


def imports(path):
    """All that the file imports from the package, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, _, rest = (prefix + alias.name).partition(".")
                if package == "trtcompile" and rest != "__version__":
                    yield rest


def test_every_folder_has_a_layer():
    parts = {path.relative_to(PACKAGE).with_suffix("").parts[0] for path in PACKAGE.rglob("*.py")}
    assert parts == {name.partition(".")[0] for name in LAYERS}


def test_no_module_imports_from_a_layer_above_it():
    edges = [
        (".".join(path.relative_to(PACKAGE).with_suffix("").parts), imported)
        for path in PACKAGE.rglob("*.py")
        for imported in imports(path)
    ]
    assert edges
    assert [(ours, theirs) for ours, theirs in edges if layer(theirs) < layer(ours)] == []
