"""The models on the way to a patch, and the last that changes few enough samples."""

from collections.abc import Callable, Sequence

from torch import Tensor

from skboost._llboost.models.torch_layer import assign, saved
from skboost._torch.checking import count_changes
from skboost._torch.request import Request
from skboost._utils.rates import most_changes
from skboost.exceptions import ConflictError

# Each model costs passes over the data, so there are few, in a constant ratio.
SHARES = tuple(0.75**n for n in range(14, -1, -1))


def limit_changes(
    request: Request,
    weights: Sequence[Tensor],
    start: Sequence[Tensor],
    restore: Callable[[], bool],
) -> bool:
    """Test the line from ``start`` to the copy's weights, up to the first failure.

    ``restore`` makes a model on it keep the other promises, or says that it cannot;
    it does not see the holdout. Leave the copy at the last model that passed, or else
    at ``start``, and tell whether any did.
    """
    end, passed, failed = saved(weights), None, None
    for share in (0.0, *SHARES) if request.fixed.any() else SHARES:
        assign(weights, [a.lerp(b, share) for a, b in zip(start, end, strict=True)])
        if not restore():
            continue
        n_changed, n_samples = count_changes(request)
        if n_changed > most_changes(n_samples, request.booster.max_change_rate):
            failed = f"{n_changed:,} of the {n_samples:,}"
            break
        passed = saved(weights)
    if passed is None and failed and request.fixed.any():
        raise ConflictError(
            f"The least step that fixes the samples of must_fix changes {failed} of "
            "holdout, which is too many for max_change_rate. Raise that, give a larger "
            "holdout, or fix fewer samples.",
            request.fixed.nonzero()[0],
        )
    assign(weights, passed or start)
    return passed is not None
