"""Slow, plain NumPy versions of the algorithms, in float64."""

import numpy as np


def squash(vector):
    squared = np.dot(vector, vector)
    return vector * np.sqrt(squared) / (1 + squared)


def votes(children, kernel):
    """One sample's votes, (children, parents, dim). A rank-3 kernel is shared."""
    kernel = np.array(kernel, "float64")
    kernels = [kernel] * len(children) if kernel.ndim == 3 else kernel
    return np.array(
        [[child @ matrix for matrix in own] for child, own in zip(children, kernels, strict=True)]
    )


def dynamic_routing(votes, iterations, *, bias=None, leaky=False):
    """One sample's poses, and the couplings of the last pass."""
    children, parents, dim = votes.shape
    logits = np.zeros((children, parents))
    couplings = np.zeros((children, parents))
    poses = np.zeros((parents, dim))
    for _ in range(iterations):
        for i in range(children):
            couplings[i] = np.exp(logits[i]) / (leaky + np.exp(logits[i]).sum())
        for j in range(parents):
            total = sum(couplings[i, j] * votes[i, j] for i in range(children))
            poses[j] = squash(total if bias is None else total + bias[j])
        for i in range(children):
            for j in range(parents):
                logits[i, j] += np.dot(votes[i, j], poses[j])
    return poses, couplings
