"""The least time that a routing layer's training step could take on this machine."""

import functools
import time

import numpy as np

from benchmarks.measure import Job

_ITERATIONS = 3
_SIDE = 2048


def least_ms(job: Job) -> float | None:
    """Returns the time of the step's multiply-adds at the rate of a large matrix product."""
    needed = _forward_multiply_adds(job)
    # Each product has two gradients of its own size.
    return None if needed is None else 1000 * 3 * needed / _multiply_adds_per_second()


def _forward_multiply_adds(job: Job) -> int | None:
    if job.layer == "matrix":
        links = job.batch * ((job.side - 1) // 2) ** 2 * 9 * job.children * job.parents
        # Each pass has means, squares and variances, and all but the last have densities.
        return links * (64 + 16 * (4 * _ITERATIONS - 1))
    if job.layer not in ("ours", "conv", "deepcaps"):
        return None
    rows, child_dim = job.batch * max(job.side, 1) ** 2, job.child_dim * (9 if job.side else 1)
    sweeps = 2 * _ITERATIONS - 1
    by_votes = job.children * job.dim * (child_dim + sweeps)
    # With shared weights, one can sum the children first and transform the sum.
    by_sums = sweeps * child_dim * (job.children + job.dim)
    is_shared = job.share_weights or job.layer == "deepcaps"
    return rows * job.parents * (min(by_votes, by_sums) if is_shared else by_votes)


@functools.cache
def _multiply_adds_per_second() -> float:
    matrix, seconds = np.ones((_SIDE, _SIDE), np.float32), []
    for _ in range(10):
        start = time.perf_counter()
        matrix @ matrix
        seconds.append(time.perf_counter() - start)
    return _SIDE**3 / min(seconds)
