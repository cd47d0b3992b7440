"""Edge images, which leave out the flat colour that would use up a model's templates."""

from keras import ops

from keras_capsules._common.types import Tensor


def edge_image(images: Tensor) -> Tensor:
    """Returns how far each channel's two Sobel responses, added, lie from their median, in 0..1."""
    # TensorFlow's reflecting `pad` refuses an empty batch, which a replica may get.
    padded = ops.concatenate([images[:, 1:2], images, images[:, -2:-1]], 1)
    padded = ops.concatenate([padded[:, :, 1:2], padded, padded[:, :, -2:-1]], 2)
    # This is half the sum of the two Sobel kernels. The factor cancels in the normalisation below.
    after = padded[:, 2:, 2:] + padded[:, 2:, 1:-1] + padded[:, 1:-1, 2:]
    before = padded[:, :-2, :-2] + padded[:, :-2, 1:-1] + padded[:, 1:-1, :-2]
    _, height, width, channels = images.shape
    pixels = height * width
    responses = ops.swapaxes(ops.reshape(after - before, (-1, pixels, channels)), 1, 2)
    ordered = ops.sort(responses, -1)
    median = (ordered[..., (pixels - 1) // 2] + ordered[..., pixels // 2]) / 2
    edges = ops.abs(responses - median[..., None])
    edges = edges - ops.min(edges, -1, keepdims=True, initial=float("inf"))
    edges = edges / ops.maximum(ops.max(edges, -1, keepdims=True, initial=0), 1e-6)
    return ops.reshape(ops.swapaxes(edges, 1, 2), (-1, height, width, channels))
