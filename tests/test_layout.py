"""The package's imports run one way, and no two of its classes share a name."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import skboost

ROOT = Path(skboost.__file__).parent
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): (
        ast.parse(path.read_text(encoding="utf-8"))
    )
    for path in ROOT.rglob("*.py")
}
# A part may import only itself and those after it. The public modules come before all.
ORDER = [
    "_plotting",
    "_compare",
    "_torch",
    "_llboost",
    "_llboost.trees",
    "_llboost.kernel",
    "_llboost.linear",
    "_llboost.models",
    "_llboost.core",
    "_star",
    "_utils",
    "_migrations",
    "exceptions",
]


def imports_of(module):
    """Return the package's modules that one imports, also inside its functions."""
    return {
        whole
        if (whole := f"{node.module}.{alias.name}"[8:]) in TREES
        else node.module[8:]
        for node in ast.walk(TREES[module])
        if isinstance(node, ast.ImportFrom) and node.module.startswith("skboost")
        for alias in node.names
    }


def level(module):
    parts = [part for part in ORDER if f"{module}.".startswith(f"{part}.")]
    return ORDER.index(max(parts, key=len)) if parts else -1


def test_imports_run_downwards():
    pairs = [(module, other) for module in TREES for other in imports_of(module)]
    assert len(pairs) > 300
    assert [pair for pair in pairs if level(pair[0]) > level(pair[1])] == []
    assert [(a, b) for a, b in pairs if "_llboost" in a and "_star" in b] == []


def test_there_is_no_cycle():
    order = TopologicalSorter({module: imports_of(module) for module in TREES})
    assert set(order.static_order()) == set(TREES)


def test_no_two_classes_share_a_name():
    nodes = (node for tree in TREES.values() for node in ast.walk(tree))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
