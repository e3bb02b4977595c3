"""Every benchmark imports, so that a renaming in the package cannot strand one."""

import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODULES = sorted(
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in ROOT.glob("benchmarks/*/[a-z]*.py")
)


@pytest.mark.parametrize("name", MODULES)
def test_a_benchmark_imports_and_says_what_it_measures(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    assert importlib.import_module(name).__doc__
