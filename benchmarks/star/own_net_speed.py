"""Time Star beside plain skorch and torchensemble. Keep the machine otherwise idle.

Usage: python -m benchmarks.star.own_net_speed
"""

from functools import partial

import numpy as np
import torch
from sklearn.base import clone

from benchmarks._common.report import print_header, print_row, seconds
from benchmarks.star.methods import image_net, star, table_net
from benchmarks.star.net_rivals import TorchEnsemble

rng = np.random.default_rng(0)
TABLE = np.float32(rng.normal(size=(1000, 13))), np.float32(rng.normal(size=(1000, 1)))
IMAGES = np.float32(rng.normal(size=(1280, 1, 28, 28))), rng.integers(0, 10, 1280)


def interleaved(models, data, repeats):
    """Return each model's time in each round, so that drifts in speed cancel."""
    fits = [partial(model.fit, *data) for model in models]
    return np.array([[seconds(fit, 1) for fit in fits] for _ in range(repeats + 1)])[1:]


def whole_fits():
    print_header("net", "members", "seconds", "of plain skorch", "of torchensemble")
    for name, net, data in (
        ("MLP", table_net(13, 5), TABLE),
        ("LeNet", image_net(5), IMAGES),
    ):
        d, kinds = 3, ("snapshot", "independent")
        models = [star(net, 0, n_members=d, members=kind) for kind in kinds]
        models.append(clone(net).set_params(max_epochs=(d + 1) * net.max_epochs))
        if name == "MLP":
            models.append(TorchEnsemble(d + 1, net.max_epochs, snapshots=True))
        times = interleaved(models, data, 5 if name == "MLP" else 3)
        for kind, ours in zip(kinds, times.T, strict=False):
            ratios = [f"{np.median(ours / rival):.2f}" for rival in times.T[2:]]
            print_row(name, kind, f"{np.median(ours):.2f}", *[*ratios, ""][:2])


def star_epochs():
    print_header(
        "d", "star epoch / a member's epoch", "star epoch / plain skorch epoch"
    )
    net = table_net(13, 2)
    for d in (2, 5, 20):
        ratios = []
        for seed in range(11):
            history = star(net, seed, n_members=d).fit(*TABLE).history_
            member, last = (
                np.median([e["dur"] for e in part])
                for part in (history[-4:-2], history[-2:])
            )
            ratios.append(
                [
                    last / member,
                    last / np.median(clone(net).fit(*TABLE).history[:, "dur"]),
                ]
            )
        print_row(d, *(f"{ratio:.2f}" for ratio in np.median(ratios, axis=0)))


if __name__ == "__main__":
    print(f"torch threads: {torch.get_num_threads()}")
    whole_fits()
    star_epochs()
