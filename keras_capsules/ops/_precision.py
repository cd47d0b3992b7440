"""Moving between half precision and the precision that norms and softmax need."""

import keras
from keras import ops

from keras_capsules._common.types import Tensor

_FLOAT16_MAX = 65504.0


def dtype_of(x: Tensor) -> str:
    return str(keras.backend.standardize_dtype(x.dtype))


def at_least_float32(dtype: str) -> str:
    """Returns float32, unless `dtype` is wider still."""
    return "float64" if dtype == "float64" else "float32"


def upcast(x: Tensor) -> Tensor:
    return ops.cast(x, at_least_float32(dtype_of(x)))


def saturating_cast(x: Tensor, dtype: str) -> Tensor:
    """Casts `x`, giving float16's largest value in place of infinity."""
    if dtype == "float16":
        x = ops.clip(upcast(x), -_FLOAT16_MAX, _FLOAT16_MAX)
    return ops.cast(x, dtype)
