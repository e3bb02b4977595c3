"""Running a benchmark's function on the code of version 0.1.0, which git holds."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

RELEASE, ROOT = "f027a02", Path(__file__).parents[2]


def in_release(module, function):
    """Return what a module's function gives there. Call this on one thread."""
    with TemporaryDirectory() as folder:
        archive, result = Path(folder, "release.tar"), Path(folder, "result")
        command = ["git", "archive", "--output", archive, RELEASE, "skboost"]
        subprocess.run(command, cwd=ROOT, check=True)
        shutil.unpack_archive(archive, folder, filter="data")
        script = (
            f"import pickle, sys; sys.path[:0] = {[folder, str(ROOT)]!r}\n"
            f"import threadpoolctl, {module} as module\n"
            "threadpoolctl.threadpool_limits(1)\n"
            f"open('result', 'wb').write(pickle.dumps(module.{function}()))"
        )
        command = [sys.executable, "-W", "ignore", "-c", script]
        subprocess.run(command, cwd=folder, check=True)
        return pickle.loads(result.read_bytes())
