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
    if len(ratios) < 2:
        return f"{gmean(ratios):.3f}" if len(ratios) else ""
    return f"{gmean(ratios):.3f} ± {np.std(ratios, ddof=1):.3f}"


def judge_intervals(ends, y):
    """Return the coverage of 90% intervals, in all and by width, and their cost.

    The interval score is the width, plus 20 times the distance to a missed target.
    """
    low, high = ends.T
    miss, width = np.maximum(np.maximum(low - y, y - high), 0), high - low
    by_width = (miss == 0)[np.argsort(width, kind="stable")]
    return {
        "covered": by_width.mean(),
        "widest fifth": by_width[-len(y) // 5 :].mean(),
        "narrowest fifth": by_width[: len(y) // 5].mean(),
        "width": width.mean(),
        "score": np.mean(width + 20 * miss),
    }
