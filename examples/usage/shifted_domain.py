"""
Patch a pretrained network for a new domain
===========================================

A pretrained ResNet-18 has learnt to read digits. Then inverted images arrive, and after
them mirrored ones. Each time, its last layer is corrected so that the images it has
seen keep their scores, also once it is saved and loaded again. Then, for turned
images, the last stage may change too, and every label still stays.

This needs ``transformers``, and downloads microsoft/resnet-18 from huggingface.co.
"""

from tempfile import TemporaryDirectory

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch.utils.data import ConcatDataset, DataLoader, StackDataset
from transformers import ResNetForImageClassification

from skboost import compare_models
from skboost.nn import boost_model, extract_features

digits = load_digits()
images = torch.tensor(digits.images[:, None] / 8 - 1, dtype=torch.float32)
images = torch.nn.functional.interpolate(images, size=32, mode="bilinear")
images, labels = images.expand(-1, 3, -1, -1), torch.tensor(digits.target)
domains = {"plain": images, "inverted": -images, "mirrored": images.flip(3)}


def dataset(pixels, rows):
    return StackDataset(pixel_values=pixels[rows], labels=labels[rows])


@torch.no_grad()
def logits(model, data):
    return torch.cat([model(b["pixel_values"]).logits for b in DataLoader(data, 100)])


def saved_and_loaded(model):
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return ResNetForImageClassification.from_pretrained(folder)


def fine_tuned(train):
    """Return the checkpoint with a last layer fitted to ``train``."""
    model = ResNetForImageClassification.from_pretrained(
        "microsoft/resnet-18", num_labels=10, ignore_mismatched_sizes=True
    )
    head = LogisticRegression(max_iter=1000).fit(*extract_features(model, train))
    weights = {"weight": head.coef_, "bias": head.intercept_}
    model.classifier[1].load_state_dict(
        {k: torch.tensor(v) for k, v in weights.items()}
    )
    return model


def run(seed):
    """Yield each step's accuracy on unseen images of each domain, and its drift."""
    order = np.random.default_rng(seed).permutation(len(labels))
    first, *later, test = np.split(order, [150, 300, 450])
    test, seen = test[:500], [dataset(images, first)]
    model = fine_tuned(seen[0])

    def accuracies(model):
        predictions = (
            logits(model, dataset(x, test)).argmax(1) for x in domains.values()
        )
        return [100 * (p == labels[test]).float().mean().item() for p in predictions]

    yield *accuracies(model), 0.0
    for domain, rows in zip(("inverted", "mirrored"), later, strict=True):
        protected, new = ConcatDataset(seen), dataset(domains[domain], rows)
        boosted = saved_and_loaded(boost_model(model, protected, new)[0])
        drift = (
            (logits(boosted, protected) - logits(model, protected)).abs().max().item()
        )
        yield *accuracies(boosted), drift
        model, seen = boosted, [*seen, new]


# %%
# The last layer
# --------------
# There are more features than protected images, so those keep their scores.

results = np.array([list(run(seed)) for seed in range(3)])

print("Accuracy in % on 500 unseen images, over 3 seeds\n")
print(f"{'':20}", *(f"{name:>11}" for name in domains), "  drift of seen logits")
for step, result in zip(
    ("fitted on plain", "+ 150 inverted", "+ 150 mirrored"),
    results.swapaxes(0, 1),
    strict=True,
):
    cells = (f"{a.mean():5.1f} ± {a.std(ddof=1):3.1f}" for a in result.T[:3])
    print(f"{step:20}", *cells, f"  {result[:, 3].max():.1e}")

# %%
# The last stage too
# ------------------
# ``unfreeze`` learns new features. Scores then move, and the labels stay.

first, later, test = np.split(np.random.default_rng(0).permutation(1400), [600, 900])
turned, protected = images.rot90(1, (2, 3)), dataset(images, first)
model = fine_tuned(protected)

print(f"\n{'+ 300 turned':26} turned   plain  protected labels changed")
for unfreeze in (None, "resnet.encoder.stages.3"):
    patched, _ = boost_model(
        model, protected, dataset(turned, later), unfreeze=unfreeze
    )
    new, old, kept = (
        compare_models(model, patched, data)
        for data in (dataset(turned, test), dataset(images, test), protected)
    )
    scores = f"{new.score_after:7.1%} {old.score_after:7.1%}"
    print(f"{unfreeze or 'the last layer':25} {scores}  {len(kept.changed)}")
