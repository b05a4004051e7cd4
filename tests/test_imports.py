"""Imports run one way between folders, and objects keep out of one another's private members."""

import ast
from pathlib import Path

import trtcompile

PACKAGE = Path(trtcompile.__file__).parent
TREES = {
    path.relative_to(PACKAGE).with_suffix(""): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}

#: Each imports only from those before it. A saved model needs nothing after the runtime.
ORDER = [
    *(
        "errors",
        "caller",
        "torch_internals",
        "aliases",
        "options",
        "target",
        "profiles",
        "artifact",
        "cache",
    ),
    "runtime",
    *("reference", "graph", "lowering", "network", "converters", "partition", "compiler", "trials"),
    *("frontend", "integrations", "tools", "cli", "__init__", "__main__"),
]


def imports(tree):
    """The dotted name of all that a file imports, inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "an import is relative"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).split(".") for alias in node.names)


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def test_every_folder_has_its_place():
    assert {path.parts[0] for path in TREES} == set(ORDER)


def test_imports_run_one_way():
    edges = {
        (path.parts[0], name[1])
        for path, tree in TREES.items()
        for name in imports(tree)
        if name[0] == "trtcompile" and name[1:] and name[1] in ORDER
    }
    assert len(edges) > len(ORDER)
    assert {
        (ours, theirs) for ours, theirs in edges if ORDER.index(theirs) > ORDER.index(ours)
    } == set()
    assert {ours for ours, theirs in edges if theirs == "integrations"} <= {
        "integrations",
        "__init__",
    }


def test_private_members_are_read_only_by_their_owners_and_torch_internals():
    documented = {"_asdict", "_fields", "_replace", "_exit"}  # of named tuples, and of os
    found = []
    for path, tree in TREES.items():
        if path.parts[0] == "torch_internals":
            continue
        found += [f"{path}: {name}" for name in imports(tree) if any(map(is_private, name))]
        found += [
            f"{path}: {ast.unparse(node)}"
            for node in ast.walk(tree)
            if isinstance(node, ast.Attribute) and is_private(node.attr)
            if node.attr not in documented
            if ast.unparse(node.value)
            not in ("self", "cls", "super()", "aten", "kinds.aten")  # ops' names
        ]
    assert found == []
