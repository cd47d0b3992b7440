"""Failing on a value that is known only when a graph runs."""

import keras
from keras import ops

from keras_capsules._types import Tensor


def fail_in_graph_unless(valid: Tensor, rule: str) -> Tensor:
    """Returns `valid`, by way of an op that fails on the CPU if any of it is False.

    `keras.ops` has no assertion, but a lookup past the end of a table is an error,
    and the error quotes the op's name.
    """
    with keras.name_scope(rule):
        found = ops.take(ops.ones((1,), "int32"), ops.where(valid, 0, 1))
    return valid & ops.equal(found, 1)
