"""Drawing an image from part capsules."""

from collections.abc import Mapping, Sequence
from typing import Any

from keras import ops

from keras_capsules._common.arguments import (
    boolean,
    invalid,
    one_of,
    positive_int,
    positive_ints,
    positive_number,
)
from keras_capsules._common.saving import constructor_config, saveable
from keras_capsules._common.types import Capsules, Config, Shape, Tensor, shapes_of
from keras_capsules.layers._stacked.base import Float32Layer, bounded
from keras_capsules.layers._stacked.mixtures import pixel_mixture
from keras_capsules.layers._stacked.templates import Templates
from keras_capsules.layers._stacked.warp import pixel_positions, warp
from keras_capsules.ops._reductions import softmax, softplus

_MIN_PRESENCE = 1e-16
_ABSENT = -1e8


@saveable
class TemplateDecoder(Float32Layer):
    """Places a learned template at each part's pose, and mixes them pixel by pixel.

    A pose takes the template's points to the image's. Both run from -1 to 1, with x to the
    right and y downwards. Each pixel is a Gaussian mixture of the parts and a background,
    weighted by `softmax(alpha + log presence)`. The layer gives that mixture's mean.

    Args:
        image_shape: `(height, width, channels)`.
        template_size: One side, or `(height, width)`.
        use_alpha: Learn where each template is opaque. Otherwise the brighter part wins.
        template_activation: `"sigmoid"` or `"clip"`, which keeps templates and colours in 0..1.
        pixel_std: The standard deviation of every component, for `errors`.

    Input shape:
        What `PrimaryPartCapsule2D` gives.

    Output shape:
        `(batch, *image_shape)`.

    Example:
        >>> parts = kc.layers.PrimaryPartCapsule2D(12)(np.ones((2, 5, 5, 8)))
        >>> kc.layers.TemplateDecoder((28, 28, 1))(parts).shape
        TensorShape([2, 28, 28, 1])

    Reference:
        Kosiorek, Sabour, Teh and Hinton, "Stacked Capsule Autoencoders", 2019.
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        *,
        template_size: int | Sequence[int] = 11,
        use_alpha: bool = True,
        template_activation: str = "sigmoid",
        pixel_std: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(image_shape, Sequence) or len(image_shape) != 3:
            fix = "A grey image has 1 channel."
            raise invalid("image_shape", "(height, width, channels)", image_shape, fix)
        self.image_shape = positive_ints("image_shape", image_shape, 3)
        self.template_size = positive_ints("template_size", template_size, 2)
        if min(self.template_size) < 2:
            raise invalid("template_size", "at least 2", template_size)
        self.use_alpha = boolean("use_alpha", use_alpha)
        self.template_activation = one_of(
            "template_activation", template_activation, ["sigmoid", "clip"]
        )
        self.pixel_std = positive_number("pixel_std", pixel_std)

    def build(self, input_shape: Any) -> None:
        self._sizes = parts, features = _part_sizes(input_shape)
        shape = (*self.template_size, self.image_shape[-1])
        self.templates = Templates(
            shape, self.template_activation, name="templates", **self._sublayer_options()
        )
        self.templates.build((None, parts, features))
        self.background = self.add_weight(name="background", shape=(), initializer="zeros")
        if self.use_alpha:
            self.alpha = self.add_weight(
                name="alpha", shape=(parts, *self.template_size, 1), initializer="zeros"
            )
            self.background_alpha = self.add_weight(
                name="background_alpha", shape=(), initializer="zeros"
            )
        else:
            self.temperature = self.add_weight(name="temperature", shape=(), initializer="zeros")

    def call(self, parts: Capsules) -> Tensor:
        mixture = self.components(parts)
        return ops.sum(mixture["weights"] * mixture["means"], 1)

    def components(self, parts: Capsules) -> Mapping[str, Tensor]:
        """Returns `"means"` and `"weights"`, `(batch, parts + 1, *image_shape)`.

        The background is last. With alpha, the weights have one channel.
        """
        means, logits = self._components(parts, self._positions())

        def as_images(channels: Sequence[Tensor]) -> Tensor:
            shape = (-1, self._sizes[0] + 1, *self.image_shape[:2], len(channels))
            return ops.reshape(ops.swapaxes(ops.stack(channels, -1), 0, 1), shape)

        weights = [softmax(each, 0) for each in logits]
        return {"means": as_images(means), "weights": as_images(weights)}

    def errors(
        self, parts: Capsules, images: Tensor, pixels: Tensor | None = None
    ) -> Mapping[str, Tensor]:
        """Compares the mixture with `images`, and returns two values for each.

        `"nll"` is the negative log-likelihood above its floor, which is 0.9189 +
        log(pixel_std) for each value of the image. `"mse"` is that of the mixture's mean.
        Given the flat indices of some `pixels`, both are estimated from those alone.
        """
        if tuple(images.shape[1:]) != self.image_shape:
            raise ValueError(
                f"`images` must be of shape (batch, *{self.image_shape}), as the decoder draws "
                f"them. Received: shape {tuple(images.shape)}."
            )
        positions = self._positions()
        count = positions.shape[1]
        targets = ops.reshape(ops.cast(images, self.compute_dtype), (-1, count, images.shape[-1]))
        if pixels is not None:
            positions, targets = ops.take(positions, pixels, 1), ops.take(targets, pixels, 1)
        nll, mse = pixel_mixture(
            ops.unstack(bounded(targets), axis=-1),
            *self._components(parts, positions),
            self.pixel_std,
        )
        return {"nll": nll * (count / positive_int("len(pixels)", positions.shape[1])), "mse": mse}

    def compute_output_shape(self, input_shape: Any) -> Shape:
        _part_sizes(input_shape)
        return (input_shape["pose"][0], *self.image_shape)

    def get_config(self) -> Config:
        return {**super().get_config(), **constructor_config(self)}

    def _positions(self) -> Tensor:
        return ops.convert_to_tensor(pixel_positions(*self.image_shape[:2]), self.compute_dtype)

    def _components(self, parts: Capsules, positions: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Returns means and logits, each `(parts + 1, batch, pixels)` for a channel."""
        _part_sizes(shapes_of(parts), self._sizes)
        parts = {name: ops.cast(each, self.compute_dtype) for name, each in parts.items()}
        pictures = self.templates.uncolored()
        if self.use_alpha:
            pictures = ops.concatenate([pictures, self.alpha], -1)
        # Colour comes after the warp, so that the whole batch can share one small lookup table.
        warped = warp(pictures, bounded(parts["pose"]), positions)
        colors = ops.transpose(self.templates.colors(parts["features"]), (2, 1, 0))
        colors = ops.unstack(colors[..., None])
        means = [each * color for each, color in zip(warped, colors, strict=False)]
        background = ops.sigmoid(self.background)

        if self.use_alpha:
            opacities, background_logit = warped[-1:], softplus(self.background_alpha)
        else:
            sharpness = 1.0 / (softplus(self.temperature + 0.5) + 1e-4)
            opacities = [each * sharpness for each in means]
            background_logit = background * sharpness
        presences = ops.transpose(parts["activation"])[..., None]
        log_presences = ops.where(
            presences < _MIN_PRESENCE, _ABSENT, ops.log(ops.maximum(presences, _MIN_PRESENCE))
        )
        return (
            [_with_last(each, background) for each in means],
            [_with_last(each + log_presences, background_logit) for each in opacities],
        )


def _with_last(components: Tensor, value: Tensor) -> Tensor:
    return ops.concatenate([components, ops.zeros_like(components[:1]) + value])


def _part_sizes(shapes: Any, built_for: tuple[int, int] | None = None) -> tuple[int, int]:
    """Returns the numbers of parts and of features."""
    if isinstance(shapes, Mapping) and set(shapes) == {"pose", "activation", "features"}:
        pose, activation, features = (
            tuple(shapes[name][1:]) for name in ("pose", "activation", "features")
        )
        is_known = len(features) == 2 and None not in features and built_for in (None, features)
        if is_known and (pose, activation) == ((features[0], 6), features[:1]):
            return features[0], features[1]
    parts, count = built_for or ("parts", "features")
    raise ValueError(
        f"TemplateDecoder expects a dict of 'pose' (batch, {parts}, 6), 'activation' (batch, "
        f"{parts}) and 'features' (batch, {parts}, {count}). Received: shapes {shapes}. "
        "`PrimaryPartCapsule2D` gives one."
    )
