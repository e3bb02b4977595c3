"""A loader is read whole and in order, but never beyond a subset that it picks."""

import pytest
import torch
from torch import nn
from torch.utils import data

from skboost import LLBoostClassifier
from skboost.nn import boost_model, extract_features

X = torch.randn(28, 20, generator=torch.Generator().manual_seed(0))
ROWS = data.TensorDataset(X, torch.arange(28))
ALL, SOME = list(range(28)), [9, 3, 20, 4, 11]


class Drawn:
    """A sampler of an unknown class, which calls a function for each epoch."""

    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        return iter(self.draw())


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def batches(size, count=None):
    return [batch.tolist() for batch in torch.randperm(28).split(size)][:count]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"batch_size": 16, "shuffle": True, "drop_last": True}, ALL),
        ({"dataset": Stream(), "batch_size": 16, "drop_last": True}, ALL),
        ({"batch_sampler": data.BatchSampler(ALL, 16, drop_last=True)}, ALL),
        ({"sampler": data.BatchSampler(ALL, 16, True), "batch_size": None}, ALL),
        ({"sampler": data.RandomSampler(ROWS, True, 9)}, ALL),
        ({"sampler": data.WeightedRandomSampler([1e-9] + [1] * 27, 9)}, ALL),
        ({"sampler": data.DistributedSampler(ROWS, 3, 0, drop_last=True)}, ALL),
        ({"sampler": Drawn(lambda: torch.randint(28, (28,)).tolist())}, ALL),
        ({"batch_sampler": Drawn(lambda: batches(8, 3))}, ALL),
        ({"sampler": data.SubsetRandomSampler(torch.tensor(SOME))}, SOME),
        ({"sampler": SOME, "batch_size": 2, "drop_last": True}, SOME),
        ({"sampler": data.WeightedRandomSampler([1, 0, 5] + [0] * 25, 9)}, [0, 2]),
        ({"sampler": Drawn(lambda: torch.randperm(5).tolist())}, ALL[:5]),
        ({"batch_sampler": Drawn(lambda: [SOME[:2], SOME[2:]])}, SOME),
    ],
)
def test_the_rows_that_are_read(settings, expected):
    torch.manual_seed(0)
    loader = data.DataLoader(**{"dataset": ROWS} | settings)
    before = dict(vars(loader))
    features, rows = extract_features(nn.Linear(20, 3), loader)
    assert rows.tolist() == expected
    assert torch.equal(torch.tensor(features), X[expected])
    assert vars(loader) == before


def test_an_unknown_sampler_that_resamples_some_rows_is_refused():
    sampler = Drawn(lambda: torch.randint(9, (9,)).tolist())
    with pytest.raises(ValueError, match=r"Drawn drops or resamples.*Subset"):
        extract_features(nn.Linear(20, 3), data.DataLoader(ROWS, sampler=sampler))


def test_a_subclass_of_the_loader_still_prepares_its_batches():
    class Doubling(data.DataLoader):
        def __iter__(self):
            return ((2 * x, y) for x, y in super().__iter__())

    features, _ = extract_features(nn.Linear(20, 3), Doubling(ROWS, 16, drop_last=True))
    assert torch.equal(torch.tensor(features), 2 * X)


@pytest.mark.filterwarnings("ignore:The fixes take a step")
def test_dropped_rows_are_protected_and_a_mask_follows_the_data_set():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 3))
    new = torch.randn(200, 20)
    y = new[:, :3].argmax(dim=1)
    y[-1] = (y[-1] + 1) % 3  # which only must_fix would make it learn
    old, learned = (
        data.DataLoader(data.TensorDataset(*columns), 16, shuffle=True, drop_last=True)
        for columns in ([X], [new, y])
    )
    settings, mask = LLBoostClassifier(gamma=50.0), torch.arange(200) == 199
    patched, _ = boost_model(model, old, learned, booster=settings, must_fix=mask)
    assert torch.equal(patched(X).argmax(dim=1), model(X).argmax(dim=1))
    assert patched(new[-1]).argmax() == y[-1]


def test_random_augmentation_of_protected_rows_is_refused():
    class Noisy(data.TensorDataset):
        def __getitem__(self, row):
            return self.tensors[0][row] + 0.1 * torch.randn(20), self.tensors[1][row]

    torch.manual_seed(0)
    model, new = nn.Linear(20, 3), torch.randn(100, 20)
    noisy = Noisy(new, new[:, :3].argmax(dim=1))
    with pytest.raises(ValueError, match="Switch off random augmentation"):
        boost_model(model, noisy, noisy)
    assert boost_model(model, (X[:3], None), noisy)[1].status_ == "boosted"
