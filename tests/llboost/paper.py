"""Algorithm 1 of the LLBoost paper as a plain loop, with zero as a first candidate."""

import numpy as np


def plain_search(X, weights, score, gamma, n_candidates, rank, rng):
    held = np.linalg.svd(X)[2][:rank]
    projector = np.eye(X.shape[1]) - held.T @ held
    best, best_score = weights, score(weights)
    for _ in range(n_candidates):
        z = rng.normal(size=weights.shape)
        candidate = weights + gamma * (z / np.linalg.norm(z)) @ projector
        if (candidate_score := score(candidate)) > best_score:
            best, best_score = candidate, candidate_score
    return best - weights, best_score
