"""How many fixes hold for slightly changed copies, and how many other rows change.

Twenty mistakes are fixed. Some recipes also give a few copies of each as rows to fix.
The copies that are counted are made by other edits than those. Set TQDM_DISABLE=1.
"""

from collections import defaultdict

import numpy as np
import torch

from benchmarks._common.fashion import load_images
from benchmarks._common.report import (
    mean_and_spread,
    print_header,
    print_row,
    run_cases,
)
from benchmarks._common.tails import (
    SentimentFront,
    SentimentTail,
    cached,
    fit_head,
    image_inputs,
    resnet,
    sentences,
    shifted_images,
)
from skboost import LLBoostClassifier
from skboost.nn import boost_model

N_FIXES, SEEDS = 20, range(3)
# The margin, whether copies are fixed too, and whether the last block is unfrozen.
RECIPES = {
    "the default": ("auto", False, False),
    "margin=2": (2.0, False, False),
    "copies, margin=2": (2.0, True, False),
    "unfreeze": ("auto", False, True),
    "unfreeze, copies": ("auto", True, True),
}
GIVEN_SHIFTS = (0, 1), (0, -1), (1, 0), (-1, 0)
COUNTED_SHIFTS = (1, 1), (1, -1), (-1, 1), (-1, -1)
# The model ignores case, so a change of case would always hold.
GIVEN_EDITS = "{}", "{}?", "so, {}.", "{}, then."
COUNTED_EDITS = "{}!", "{}...", "anyway, {}.", "{}, by the way."


def take(X, rows):
    return {k: v[rows] for k, v in X.items()} if isinstance(X, dict) else X[rows]


@torch.no_grad()
def labels(model, X):
    if not isinstance(X, dict):
        return model(X).argmax(dim=1).numpy()
    order = X["real"].sum(dim=1).argsort()  # which spares the padding
    scores = torch.cat([model(**take(X, rows)) for rows in order.split(50)])
    return scores.argmax(dim=1)[order.argsort()].numpy()


def run(name, model, X, y, n_protected, copies_of, seed, results):
    """Fix mistakes among the unprotected rows; the others of those are the unseen."""
    order = np.random.default_rng(seed).permutation(len(y))
    protected, rest = order[:n_protected], order[n_protected:]
    model, y = model(protected), y.numpy()
    # Mistakes come from a part of their own, so the unseen rows stay a fair sample.
    searched, unseen = rest[: len(rest) // 3], rest[len(rest) // 3 :]
    wrong = searched[labels(model, take(X, searched)) != y[searched]][:N_FIXES]
    (given, counted), before = copies_of(wrong), labels(model, take(X, unseen))

    def record(recipe, patched, after):
        held = np.mean(labels(patched, counted) == np.tile(y[wrong], 4))
        gain = np.mean(after == y[unseen]) - np.mean(before == y[unseen])
        results[recipe].append(100 * np.array([held, np.mean(after != before), gain]))
        print(seed, len(wrong), recipe, results[recipe][-1].round(1), flush=True)

    record("no patch", model, before)
    for recipe, (margin, copies, deep) in RECIPES.items():
        size = len(wrong) * (5 if copies else 1)
        patched, _ = boost_model(
            model,
            (take(X, protected), None),
            (take(given, slice(size)), np.tile(y[wrong], 5)[:size]),
            booster=LLBoostClassifier(margin=margin, random_state=seed),
            must_fix=True,
            unfreeze=name if deep else None,
        )
        record(recipe, patched, labels(patched, take(X, unseen)))


def measure(*arguments):
    results = defaultdict(list)
    for seed in SEEDS:
        run(*arguments, seed, results)
    print_header("recipe", "copies right", "unseen rows changed", "their accuracy")
    for recipe, rows in results.items():
        print_row(
            recipe, *map(mean_and_spread, np.transpose(rows), (".0f", ".1f", "+.1f"))
        )


def images():
    """ResNet-18 on Fashion-MNIST, with 2,000 protected rows. Copies move by a pixel."""
    (front, tail), (X, y) = resnet(), shifted_images("plain")
    pictures = load_images("train")[0]

    def copies_of(rows):
        padded = np.pad(pictures[rows], ((0, 0), (1, 1), (1, 1)))
        for moves in (((0, 0), *GIVEN_SHIFTS), COUNTED_SHIFTS):
            moved = [
                np.roll(padded, move, axis=(1, 2))[:, 1:-1, 1:-1] for move in moves
            ]
            yield image_inputs(front, np.concatenate(moved))

    measure("0", lambda rows: fit_head(tail, X[rows], y[rows]), X, y, 2000, copies_of)


def text():
    """DistilBERT for sentiment, with 500 protected sentences from product reviews."""
    (texts, y), front, tail = sentences(), SentimentFront(), SentimentTail()
    X = cached("block-5-sentences", lambda: front(texts))

    def copies_of(rows):
        whole = [texts[row] for row in rows]
        bare = [each.rstrip(" .!?") for each in whole]
        yield front(
            whole + [edit.format(each) for edit in GIVEN_EDITS for each in bare]
        )
        yield front([edit.format(each) for edit in COUNTED_EDITS for each in bare])

    measure("block", lambda _: tail, X, y, 500, copies_of)


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_cases(images, text)
