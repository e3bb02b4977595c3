"""Timing, and the Markdown tables that the benchmarks print."""

import sys
import time
import tracemalloc

import numpy as np
from threadpoolctl import threadpool_limits


def seconds(function, repeats):
    """Return the median wall time of ``function()``."""
    times = []
    for _ in range(repeats):
        time.sleep(0.3)  # idle BLAS threads spin for a while, and slow the next library
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def timed(function, *arguments, **options):
    """Return the value of one call, and its wall time."""
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def cpu_timed(function, *arguments, **options):
    """Return the value of one call, and its CPU time."""
    start = time.process_time()
    return function(*arguments, **options), time.process_time() - start


def cpu_seconds(function, *arguments):
    """Return the CPU time of one call."""
    return cpu_timed(function, *arguments)[1]


def peak_bytes(function):
    """Return the most that ``function()`` has allocated at any one time."""
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def mean_and_spread(values, form):
    """Format the mean, and the standard deviation over seeds."""
    if len(values) == 1:
        return f"{values[0]:{form}}"
    return f"{np.mean(values):{form}} ± {np.std(values, ddof=1):{form.lstrip('+')}}"


def print_header(*names):
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def run_cases(*cases, threads=1):
    """Run the functions that the command line names, or else all of them.

    On few cores LogisticRegression is fastest with one thread.
    """
    with threadpool_limits(threads):
        for case in cases:
            if case.__name__ in sys.argv[1:] or len(sys.argv) == 1:
                print(f"\n{case.__doc__}")
                case()
