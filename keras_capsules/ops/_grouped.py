"""A batched matrix product with constant matrices, as a grouped convolution, for int8 files.

An NPU runs convolutions on its multiplier array, and streams their weights from flash. It runs a
batched matrix product on its far slower elementwise unit.
"""

from keras import ops

from keras_capsules._common.types import Tensor


def times_own_kernel(children: Tensor, kernel: Tensor) -> Tensor:
    """Multiplies `(rows, types, n)` by `(types, n, m)`, and returns `(rows, types, m)`."""
    types, n, m = kernel.shape
    image = ops.reshape(children, (1, -1, 1, types * n))
    filters = ops.reshape(ops.swapaxes(kernel, 0, 1), (1, 1, n, types * m))
    return ops.reshape(ops.conv(image, filters, data_format="channels_last"), (-1, types, m))
