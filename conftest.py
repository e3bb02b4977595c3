import os
import re
import sys
from importlib.util import find_spec

import pytest

# scikit-learn's array API check needs this, and SciPy reads it on import.
os.environ["SCIPY_ARRAY_API"] = "1"
os.environ["MPLBACKEND"] = "agg"
HAS_TORCH = find_spec("torch") is not None


def pytest_ignore_collect(collection_path):
    """Leave out the files that import torch, where `make test-newest` has none."""
    if HAS_TORCH or collection_path.suffix not in (".py", ".md"):
        return None
    text = collection_path.read_text(encoding="utf-8")
    imports = r"^(>>> )?(import|from) (torch|skorch|skboost\.nn|nets)\b|>>> .*StarEns"
    parts = {
        "star",
        "_star",
        "torch_models",
        "_torch",
        "torch_layer.py",
        "released",
        "nn.py",
    }
    needs = re.search(imports, text, re.M) or parts & set(collection_path.parts[-3:])
    return True if needs else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skip what needs torch there, or a converter that lags behind scikit-learn."""
    try:
        return (yield)
    except Exception as error:
        cause = getattr(error, "failures", [error])[0]
        cause = getattr(cause, "exc_info", (None, cause))[1]
        lacking = re.search("torch|skorch|PassiveAggressive", str(cause))
        if not HAS_TORCH and isinstance(cause, ImportError) and lacking:
            pytest.skip(str(cause))
        raise


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture(autouse=True)
def _keep_the_manuals_files_out_of_the_tree(request, monkeypatch):
    if isinstance(request.node, pytest.DoctestItem):
        monkeypatch.chdir(request.getfixturevalue("tmp_path"))
