"""torchensemble's regressors behind ``fit`` and ``predict``, with the poster's net.

Install it with ``pip install --no-deps torchensemble``: it lists torchvision, which
these regressors do not use.
"""

from contextlib import redirect_stdout

import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.star.methods import mlp


class Block(torch.nn.Module):
    def __init__(self, n_inputs):
        super().__init__()
        self.layers = mlp(n_inputs)

    def forward(self, X):
        return self.layers(X)


class TorchEnsemble:
    def __init__(self, n_members, epochs_per_member, *, snapshots):
        self.n_members, self.snapshots = n_members, snapshots
        self.epochs = epochs_per_member * (n_members if snapshots else 1)

    def fit(self, X, y):
        from torchensemble import SnapshotEnsembleRegressor, VotingRegressor

        kind = SnapshotEnsembleRegressor if self.snapshots else VotingRegressor
        self.model = kind(Block, self.n_members, {"n_inputs": X.shape[1]}, cuda=False)
        self.model.set_optimizer("Adam", lr=0.01, fused=True)
        rows = TensorDataset(torch.tensor(X), torch.tensor(y).reshape(-1, 1))
        loader = DataLoader(rows, batch_size=32, shuffle=True, drop_last=True)
        with redirect_stdout(None):
            self.model.fit(loader, epochs=self.epochs, save_model=False)
        return self

    def predict(self, X):
        return self.model.predict(X).detach().numpy()
