"""The paper's Algorithm 1 in float32 PyTorch, batched as well as we know how.

The projection is applied once to the validation rows rather than to each candidate,
a batch of candidates is one matrix product, and no argmax is taken.
"""

import torch


def with_ones(X, device="cpu"):
    return torch.nn.functional.pad(torch.as_tensor(X, device=device), (0, 1), value=1.0)


def held_directions(X_train, rank, device="cpu"):
    """Return the leading right singular vectors of the training rows, as columns."""
    train = with_ones(X_train, device)
    if len(train) < train.shape[1]:
        return torch.linalg.svd(train.T, full_matrices=False).U[:, :rank]
    return torch.linalg.eigh(train.T @ train).eigenvectors[:, -rank:]


class TorchSearch:
    """The validation rows made ready for a search, on the device of ``held``."""

    def __init__(self, coef, intercept, held, X_val, y_val):
        self.held, device = held, held.device
        self.weights = torch.column_stack(
            [torch.tensor(part, device=device).float() for part in (coef, intercept)]
        )
        # Rows of one class lie together, so that their own scores are a slice.
        self.labels, order = torch.tensor(y_val, device=device).sort()
        val = with_ones(X_val, device)[order]
        self.ends = torch.bincount(self.labels).cumsum(0).tolist()
        self.projected = (val - val @ held @ held.T).T.contiguous()
        self.scores = self.weights @ val.T

    def __call__(self, gamma, n_candidates, batch_size):
        """Return the best validation accuracy, and the weights that reach it."""
        best_count, best, held = -1, None, self.held
        for start in range(0, n_candidates, batch_size):
            size = min(batch_size, n_candidates - start)
            draws = torch.randn(size, *self.weights.shape, device=held.device)
            draws *= gamma / torch.linalg.vector_norm(draws, dim=(1, 2), keepdim=True)
            outputs = (draws @ self.projected).add_(self.scores)
            count, index = self._count_right(outputs).max(0)
            if count > best_count:
                best_count, best = int(count), draws[index].clone()
        return best_count / len(self.labels), self.weights + best - best @ held @ held.T

    def _count_right(self, outputs):
        n_outputs, labels = outputs.shape[1], self.labels
        if n_outputs == 1:
            return ((outputs[:, 0] > 0) == labels).sum(1)
        top = outputs.amax(1)
        if n_outputs > 32:  # one gather beats a loop over so many slices
            own = outputs.gather(1, labels.expand(len(outputs), 1, -1))[:, 0]
            return (own == top).sum(1)
        spans = zip([0, *self.ends], self.ends, strict=False)
        return sum(
            (outputs[:, label, a:b] == top[:, a:b]).sum(1)
            for label, (a, b) in enumerate(spans)
        )
