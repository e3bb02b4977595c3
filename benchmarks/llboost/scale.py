"""The paper's three sizes on synthetic features, beside batched PyTorch and the floor.

Every step runs in a process of its own, so that its peak memory is its own (Linux).
Keep the machine otherwise idle.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

from benchmarks._common.report import print_header, print_row
from benchmarks.llboost.scale_steps import (
    Size,
    describe,
    fit,
    search_grid,
    search_with_torch,
    summarise,
)

SIZES = {
    "small": Size(100, 100, 2048, 2, None, 0.83, batch_sizes=(512, 2048, 16384)),
    "cifar": Size(50_000, 10_000, 512, 10, 212, 0.95, batch_sizes=(16, 64, 256)),
    "imagenet": Size(1_281_167, 50_000, 2048, 1000, 1000, 0.86, batch_sizes=(1, 2)),
}
N_CANDIDATES = 100_000
RANDOM = {"solver": "random", "n_candidates": N_CANDIDATES}


def alone(step, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(step, *arguments).result()


def memory(*runs):
    """Format the largest peak of the host, and of any GPU, in GB."""
    peaks = zip(*(run.peaks for run in runs), strict=True)
    return " + ".join(f"{max(peak) / 1e9:.2f}" for peak in peaks)


def accuracies(run):
    return [f"{100 * old:.2f} to {100 * new:.2f}" for old, new in run.value]


def compare(size, device, stream):
    """Time a whole job, from the stream to the boosted head, with either solver."""
    baseline = alone(search_with_torch, size, device, N_CANDIDATES)
    whole = baseline.value == N_CANDIDATES
    how = "in full" if whole else f"extrapolated from {baseline.value:,} candidates"
    print(
        f"Floor: {stream.floor:.3g} s. FeatureSubspace: {stream.seconds:.3g} s.\n"
        f"PyTorch: {baseline.seconds:,.1f} s, {how}, peak {memory(baseline)} GB."
    )
    names = "solver", "seconds", "x floor", "PyTorch / this", "peak, GB"
    print_header(*names, "validation, %", "test, %")
    for name, parameters in {"random": RANDOM, "convex": {}}.items():
        run = alone(fit, size, device, stream.value, parameters)
        total = stream.seconds + run.seconds
        print_row(
            name,
            f"{total:.3g}",
            f"{total / stream.floor:.2f}",
            f"{baseline.seconds / total:,.0f}",
            memory(stream, run),
            *accuracies(run),
        )


def grow(size, device, stream):
    """Multiply one dimension by ten, and time only the step that it touches."""
    print_header("ten times the", "from", "seconds", "ratio", "peak, GB")

    def row(name, start, small, large):
        times = f"{small.seconds:.1f} to {large.seconds:.1f}"
        ratio = f"{large.seconds / small.seconds:.1f}"
        print_row(
            name, f"{start:,}", times, ratio, f"{memory(small)} to {memory(large)}"
        )

    def run(size, parameters):
        return alone(fit, size, device, stream.value, parameters)

    short = replace(size, n_train=size.n_train // 10)
    row("training rows", short.n_train, alone(summarise, short, device), stream)
    few, whole = replace(size, n_val=size.n_val // 10), run(size, RANDOM)
    row("validation rows, random", few.n_val, run(few, RANDOM), whole)
    row("validation rows, convex", few.n_val, run(few, {}), run(size, {}))
    many = run(size, RANDOM | {"n_candidates": 10 * N_CANDIDATES})
    row("candidates", N_CANDIDATES, whole, many)


def choose_gamma(size, device, stream):
    """Run either solver with its defaults, so that it chooses gamma."""
    print_header('gamma="auto"', "fit, s", "peak, GB", "validation, %", "test, %")
    for solver in ("random", "convex"):
        run = alone(
            fit, size, device, stream.value, {"solver": solver, "gamma": "auto"}
        )
        print_row(solver, f"{run.seconds:.0f}", memory(run), *accuracies(run))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument(
        "--quick", action="store_true", help="only the comparison at each size"
    )
    options = parser.parse_args()
    print(f"Synthetic features, on {alone(describe, options.device)}.")
    for name in options.sizes:
        size = SIZES[name]
        print(f"\n## {name}: {size}\n")
        stream = alone(summarise, size, options.device)
        compare(size, options.device, stream)
        if name == "cifar" and not options.quick:
            grid = alone(search_grid, size, options.device)
            print(
                f"\nA 5 x 5 grid in 3 folds: {grid.seconds:.1f} s, and {grid.value:g} "
                "pass over the protected rows."
            )
        if name == "imagenet" and not options.quick:
            grow(size, options.device, stream)
            choose_gamma(size, options.device, stream)


if __name__ == "__main__":
    main()
