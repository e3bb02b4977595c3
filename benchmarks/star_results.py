"""The results of single fits: kept on disk, and summed up over seeds."""

import json
from pathlib import Path

import numpy as np
from scipy.stats import gmean


def cached(folder, name, compute):
    """Return ``compute()``, or what it returned before under this name."""
    path = Path(folder, f"{name}.json")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def gmean_and_spread(ratios):
    """Format the geometric mean of one ratio a seed, and their standard deviation."""
    return f"{gmean(ratios):.3f} ± {np.std(ratios, ddof=1):.3f}"
