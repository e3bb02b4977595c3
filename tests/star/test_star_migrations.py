"""The machinery for old pickles. tests/released opens those that the releases wrote."""

import pickle
import subprocess
import sys

import pytest
from nets import VALUES, X, brief

from skboost import _migrations

OLD_CLASSES = [
    (f"skboost.{module}", name, path.partition(":")[2])
    for module, classes in _migrations.OLD_PATHS.items()
    if isinstance(classes, dict)
    for name, path in classes.items()
]


@pytest.mark.parametrize(("module", "name", "today"), OLD_CLASSES)
def test_pickle_finds_a_class_under_its_old_path(module, name, today):
    assert pickle.loads(f"c{module}\n{name}\n.".encode()).__name__ == today
    assert not hasattr(sys.modules[module], "NeverThere")


def test_the_old_paths_import_no_extra():
    code = "import sys, skboost; assert not {'torch', 'skorch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_pickle_is_converted_once_by_each_later_format(monkeypatch):
    stored, seen = pickle.dumps(brief().fit(X, VALUES)), []
    now = _migrations.FORMAT
    later = {
        old: {"BaseStarEnsemble": lambda model, state, old=old: seen.append(old)}
        for old in range(1, now + 2)
    }
    monkeypatch.setattr(_migrations, "CONVERSIONS", later)
    monkeypatch.setattr(_migrations, "FORMAT", now + 2)
    stored = pickle.dumps(pickle.loads(stored))
    assert pickle.loads(stored).score(X, VALUES) > 0.8
    assert seen == [now, now + 1]
    monkeypatch.undo()
    with pytest.raises(ValueError, match=f"format {now + 2}.*Upgrade skboost"):
        pickle.loads(stored)
