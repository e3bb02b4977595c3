"""Patches below the last layer, beside the last layer alone and fine-tuning.

The first case takes about 15 CPU minutes, and the second 3. Set TQDM_DISABLE=1.
"""

import copy
import time
from collections import defaultdict
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from benchmarks._common.fashion import load_images
from benchmarks._common.report import (
    mean_and_spread,
    print_header,
    print_row,
    run_cases,
)
from benchmarks._common.tails import SHIFTS, fit_head, pixels, resnet, shifted_images
from skboost import LLBoostClassifier
from skboost._torch import reading, training
from skboost.nn import boost_model

N_PROTECTED, N_NEW, SEEDS = 3000, 600, range(3)
STEPS, PEAK_RATE, BATCH = 150, 1e-3, 32


def fine_tuned(model, old, new, divergence):
    """Train on all new images, with a weight on the divergence of the old ones."""
    tuned = copy.deepcopy(model)
    adam = torch.optim.Adam(tuned.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        adam, PEAK_RATE, STEPS, cycle_momentum=False
    )
    if divergence:
        with torch.no_grad():
            teacher = torch.cat([model(rows).softmax(dim=1) for rows in old.split(100)])
    for _ in range(STEPS):
        rows = torch.randperm(len(new[0]))[:BATCH]
        loss = nn.functional.cross_entropy(tuned(new[0][rows]), new[1][rows])
        if divergence:
            rows = torch.randperm(len(old))[:BATCH]
            loss += divergence * nn.functional.cross_entropy(
                tuned(old[rows]), teacher[rows]
            )
        adam.zero_grad()
        loss.backward()
        adam.step()
        schedule.step()
    return tuned


def methods(model, old, new, seed):
    yield "the old model", model
    yield "the last layer", boost_model(model, (old, None), new)[0]
    yield "fine-tuning", fine_tuned(model, old, new, 0)
    yield "with distillation", fine_tuned(model, old, new, 3)
    settings = {"booster": LLBoostClassifier(random_state=seed), "unfreeze": "0"}
    yield "unfreeze", boost_model(model, (old, None), new, **settings)[0]


def split(X, y, size, seed):
    order = torch.tensor(np.random.default_rng(seed).permutation(len(y)))
    return [(X[rows], y[rows]) for rows in (order[:size], order[size:])]


@torch.no_grad()
def labels(model, X):
    return torch.cat([model(rows).argmax(dim=1) for rows in X.split(100)])


def percent(marks):
    return 100 * marks.float().mean().item()


def shifts():
    """ResNet-18's last stage: 3,000 protected images, and 600 of a shifted domain."""
    results = defaultdict(list)
    for seed in SEEDS:
        torch.manual_seed(seed)
        old, unseen = split(*shifted_images("plain"), N_PROTECTED, seed)
        model = fit_head(resnet()[1], *old)
        kept, served = labels(model, old[0]), labels(model, unseen[0])
        for shift in ("turned", "noisy"):
            new, test = split(*shifted_images(shift), N_NEW, seed)
            start = time.process_time()
            for name, patched in methods(model, old[0], new, seed):
                seconds = time.process_time() - start
                now = labels(patched, unseen[0])
                row = (
                    percent(labels(patched, test[0]) == test[1]),
                    (labels(patched, old[0]) != kept).sum().item(),
                    percent(now == unseen[1]),
                    percent(now != served),
                    seconds,
                )
                results[shift, name].append(row)
                print(seed, shift, name, np.round(row, 1), flush=True)
                start = time.process_time()
    print_header("shift", "", "new images", "flips", "unseen old", "changed", "CPU s")
    for key, rows in results.items():
        forms = ".1f", ".0f", ".1f", ".1f", ".0f"
        print_row(*key, *map(mean_and_spread, np.transpose(rows), forms))


def cost():
    """The whole ResNet-18: CPU seconds of the fine-tuning, and of boost_model."""
    (front, tail), spent = resnet(), defaultdict(float)
    fit_head(tail, *(part[:N_PROTECTED] for part in shifted_images("plain")))
    old = pixels(load_images("train")[0][:N_PROTECTED])
    images, y = (part[:N_NEW] for part in load_images("t10k"))
    new = pixels(SHIFTS["turned"](images)), y.astype(int)

    def clocked(name, function):
        def call(*arguments, **options):
            start = time.process_time()
            result = function(*arguments, **options)
            spent[name] += time.process_time() - start
            return result

        return call

    def enforced(*arguments, enforce=training._enforce_promises):
        spent["tuning"] = spent["steps"]  # any later steps serve the guarantee
        return enforce(*arguments)

    with ExitStack() as stack:
        stack.enter_context(patch.object(training, "_enforce_promises", enforced))
        # Without the guarantee, the same fine-tuning still needs the old outputs, its
        # steps, and the held-out loss that stops them.
        for owner, name in (
            (reading.LayerReader, "store"),
            (training.AdamTrainer, "_step"),
            (training.DistillationLoss, "mean_on"),
        ):
            stack.enter_context(
                patch.object(owner, name, clocked("steps", getattr(owner, name)))
            )
        model = nn.Sequential(front, tail)
        _, booster = clocked("all", boost_model)(
            model, (old, None), new, unfreeze="1.0"
        )
    print_header("steps", "fine-tuning", "with the guarantee", "ratio")
    seconds = (f"{spent[name]:.0f}" for name in ("tuning", "all"))
    print_row(booster.n_iter_, *seconds, f"{spent['all'] / spent['tuning']:.2f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_cases(shifts, cost)
