"""Results on disk, so that a benchmark that was stopped goes on where it was."""

import json
from pathlib import Path


def cached(folder, name, compute):
    """Return ``compute()``, or what it returned before under this name."""
    path = Path(folder, f"{name}.json")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())
