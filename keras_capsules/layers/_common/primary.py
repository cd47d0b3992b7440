"""The convolution that primary capsules of vectors and of matrices start from."""

from collections.abc import Mapping

from keras import ops

from keras_capsules._common.types import CapsulesShape, Tensor, shapes_of
from keras_capsules.layers._base import KernelLayer
from keras_capsules.layers._common.window import GRID_AXES, Window
from keras_capsules.ops._precision import saturating_cast


def convolve_features(layer: KernelLayer, window: Window, inputs: Tensor) -> Tensor:
    """Applies the layer's kernel and bias. Returns `(batch * output_positions, filters)`."""
    check_feature_map(layer, window, shapes_of(inputs))
    dtype = layer.compute_dtype
    kernel, bias = layer._read_kernel(dtype, per_channel=True), layer._read_bias(dtype)
    features = window.convolve(saturating_cast(layer._fake_quantized(inputs), dtype), kernel)
    # Reshape before adding the bias, because oneDNN gives an empty batch the wrong shape.
    features = ops.reshape(features, (-1, kernel.shape[-1]))
    if bias is not None:
        features = features + bias
    return layer._fake_quantized(saturating_cast(features, dtype))


def check_feature_map(layer: KernelLayer, window: Window, shape: CapsulesShape) -> None:
    name, rank = type(layer).__name__, window.rank + 2
    if isinstance(shape, Mapping) or len(shape) != rank or shape[-1] is None:
        fix = "Data with one channel, such as a grey image, needs a last axis of size 1."
        if isinstance(shape, Mapping) or len(shape) == rank + 1:
            fix = (
                "For capsules, use `kc.layers.ConvCapsule2D` if they are vectors and "
                "`MatrixConvCapsule2D` if they are matrices, or those of the grid's rank."
            )
        raise ValueError(
            f"{name} expects a feature map of shape (batch, {GRID_AXES[window.rank]}, channels) "
            f"with known channels. Received: shape {shape}. {fix}"
        )
    if layer.built and shape[-1] != layer.kernel.shape[-2]:
        raise ValueError(
            f"{name} '{layer.name}' was built for {layer.kernel.shape[-2]} channels. "
            f"Received: shape {tuple(shape)}."
        )
    window.check_fits(shape[1:-1], name)
