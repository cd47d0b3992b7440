"""Initial weight scales that keep capsule lengths away from both 0 and 1.

Squash roughly squares a short vector's length, so with Keras's usual initializers a
few layers take every capsule to exactly zero. The constants here come from simulating
random layers; docs/dynamic-routing.md gives the formulas and their limits.
"""

import math


def routed_kernel_std(children: int, parents: int, dim: int) -> float:
    """Returns the deviation for a kernel whose votes are routed."""
    # With equal couplings, this makes a parent's sum as long as one child.
    neutral = parents / math.sqrt(children * dim)
    # Agreement then feeds back on itself, more strongly as parents / dim grows...
    gain = 2.0 / (1.0 + 8.0 * parents / dim) ** 0.25
    # ...until the children run out, which is soon if there are few for each parent.
    gain *= 1.0 + 0.7 * min(1.0, parents / children)
    return float(gain * neutral)


def primary_kernel_std(fan_in: int, dim: int) -> float:
    """Returns the deviation that makes a capsule twice as long as a typical feature."""
    return 2.0 / math.sqrt(fan_in * dim)


def primary_bias_std(dim: int) -> float:
    """Returns the deviation that keeps capsules alive however faint the features."""
    return 0.7 / math.sqrt(dim)
