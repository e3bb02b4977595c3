"""The paper's Algorithm 1 in float32 PyTorch, batched as well as we know how.

The projection is applied once to the validation rows rather than to each candidate,
a batch of candidates is one matrix product, and no argmax is taken.
"""

import torch


def torch_search(head, X_train, X_val, y_val, gamma, rank, n_candidates, batch_size):
    """Return the best validation accuracy, and the weights that reach it."""

    def with_ones(X):
        return torch.nn.functional.pad(torch.tensor(X), (0, 1), value=1.0)

    train, val, labels = with_ones(X_train), with_ones(X_val), torch.tensor(y_val)
    weights = torch.column_stack(
        [torch.tensor(head.coef_), torch.tensor(head.intercept_)]
    )
    weights = weights.float()
    if len(train) < train.shape[1]:
        held = torch.linalg.svd(train.T, full_matrices=False).U[:, :rank]
    else:
        held = torch.linalg.eigh(train.T @ train).eigenvectors[:, -rank:]
    # Rows of one class lie together, so that their own scores are a slice.
    order = torch.argsort(labels)
    val, labels = val[order], labels[order]
    ends = torch.bincount(labels).cumsum(0).tolist()
    projected, scores = (val - val @ held @ held.T).T.contiguous(), weights @ val.T

    best_count, best = -1, None
    for start in range(0, n_candidates, batch_size):
        size = min(batch_size, n_candidates - start)
        draws = torch.randn(size, *weights.shape)
        draws *= gamma / torch.linalg.vector_norm(draws, dim=(1, 2), keepdim=True)
        outputs = (draws @ projected).add_(scores)
        if len(weights) == 1:
            counts = ((outputs[:, 0] > 0) == labels).sum(1)
        else:
            top = outputs.amax(1)
            counts = sum(
                (outputs[:, label, a:b] == top[:, a:b]).sum(1)
                for label, (a, b) in enumerate(zip([0, *ends], ends, strict=False))
            )
        count, index = counts.max(0)
        if count > best_count:
            best_count, best = int(count), draws[index].clone()
    return best_count / len(val), weights + best - best @ held @ held.T
