"""The constellation autoencoder of Kosiorek, Sabour, Teh and Hinton."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from keras_capsules._common.arguments import positive_int
from keras_capsules._common.saving import constructor_config, saveable
from keras_capsules._common.types import Array, Capsules, Config, Shape, Tensor
from keras_capsules.layers import ObjectCapsuleDecoder, SetTransformer
from keras_capsules.layers._stacked.base import bounded
from keras_capsules.layers._stacked.mixtures import point_mixture
from keras_capsules.models._stacked.sparsity import (
    check_batch_covers_classes,
    checked_objects_per_example,
    prior_sparsity,
)
from keras_capsules.models._stacked.unsupervised import UnsupervisedModel
from keras_capsules.models._training.data_checks import Preview
from keras_capsules.ops._precision import at_least_float32


@saveable
class ConstellationAutoencoder(UnsupervisedModel):
    """Learns, without labels, which points of a set form a shape together.

    A Set Transformer reads the points into object capsules, whose votes must explain them.
    The model takes `[points, presences]`, `(batch, num_points, 2)` in about -1..1 and
    `(batch, num_points)`. `predict` gives the objects' presences, and `assign` each point's object.

    Args:
        num_points: The size of a set, with its absent points.
        num_objects: The most shapes in one set.
        num_votes: The most points in one shape.
        num_classes: Each object is asked to be present in one of this many examples.
        objects_per_example: How many should be present. None selects objects / classes.
        num_layers: The Set Transformer's, as are `num_heads` and `hidden_dim`.
        object_dim: The width of what it gives each object.
        object_units: The hidden units of each object's networks.
        min_vote_scale: As in `ObjectCapsuleDecoder`. A short training needs about 0.05.
        object_noise: In training, the presence logits move by up to this much.
        term_weights: New weights for any of `point_nll` (1), `lone_points` (10),
            `deformation` (10), `within_prior` (1) and `between_prior` (1, for batches of 32).

    Attributes:
        encoder: The model from points to what `ObjectCapsuleDecoder` gives.

    Example:
        >>> model = kc.models.ConstellationAutoencoder()
        >>> model.assign(kc.datasets.constellations(5).x).shape
        (5, 11)

    Reference:
        Kosiorek, Sabour, Teh and Hinton, "Stacked Capsule Autoencoders", 2019.
    """

    _default_weights: ClassVar = {
        "point_nll": 1.0,
        "lone_points": 10.0,
        "deformation": 10.0,
        "within_prior": 1.0,
        "between_prior": 1.0,
    }

    def __init__(
        self,
        num_points: int = 11,
        *,
        num_objects: int = 3,
        num_votes: int = 4,
        num_classes: int = 2,
        objects_per_example: float | None = None,
        num_layers: int = 4,
        num_heads: int = 4,
        hidden_dim: int = 128,
        object_dim: int = 32,
        object_units: int = 128,
        min_vote_scale: float = 0.01,
        object_noise: float = 2.0,
        term_weights: Mapping[str, float] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(term_weights, **kwargs)
        self.num_objects = positive_int("num_objects", num_objects)
        self.num_classes = positive_int("num_classes", num_classes)
        self.objects_per_example = checked_objects_per_example(
            objects_per_example, num_objects, num_classes
        )
        self.num_points = positive_int("num_points", num_points)
        self.object_dim = positive_int("object_dim", object_dim)
        self.object_units = positive_int("object_units", object_units)
        dtype = at_least_float32(self.compute_dtype)
        transformer = SetTransformer(
            num_objects,
            object_dim,
            num_layers=num_layers,
            num_heads=num_heads,
            hidden_dim=hidden_dim,
            dtype=dtype,
        )
        decoder = ObjectCapsuleDecoder(
            num_votes,
            transformation="similarity",
            hidden_units=object_units,
            min_vote_scale=min_vote_scale,
            noise=object_noise,
            dtype=dtype,
        )
        self.num_layers, self.num_heads = transformer.num_layers, transformer.num_heads
        self.hidden_dim = transformer.hidden_dim
        self.num_votes, self.object_noise = decoder.num_votes, decoder.noise
        self.min_vote_scale = decoder.min_vote_scale
        inputs = [
            keras.Input((num_points, 2), dtype=dtype, name="points"),
            keras.Input((num_points,), dtype=dtype, name="presences"),
        ]
        self.encoder = keras.Model(inputs, decoder(transformer(inputs)), name="encoder")
        self.built = True
        self._freeze_layers_if_asked()

    def call(self, inputs: Any, training: bool = False) -> Tensor:
        return self.encoder(self._checked(inputs), training=training)["activation"]

    def compute_output_shape(self, input_shape: Any) -> Shape:
        points = input_shape["points"] if isinstance(input_shape, Mapping) else input_shape[0]
        return (points[0], self.num_objects)

    def compute_output_spec(self, inputs: Any, training: bool = False) -> Tensor:
        return self.encoder.compute_output_spec(self._checked(inputs))["activation"]

    def encode(self, x: Any, *, batch_size: int | None = None) -> Capsules:
        """Returns the objects of `[points, presences]`. A vote's x and y are entries 2 and 5."""
        return self._predict_with(self.encoder, self._checked(x), batch_size)

    def assign(self, x: Any, *, batch_size: int | None = None) -> Array:
        """Returns the object that explains each point best, or -1 for an absent point."""
        points, presences = self._checked(x)
        _, owners = self._explain(points, presences, self.encode(x, batch_size=batch_size))
        return np.where(np.asarray(presences) > 0, ops.convert_to_numpy(owners), -1)

    def loss_terms(self, x: Any, training: bool = False) -> dict[str, Tensor]:
        points, presences = self._checked(x)
        objects = self.encoder([points, presences], training=training)
        presences = ops.cast(presences, at_least_float32(self.compute_dtype))
        log_likelihoods, owners = self._explain(points, presences, objects)

        owned = ops.one_hot(owners, self.num_objects, dtype=presences.dtype)
        counts = ops.sum(owned * ops.cast(presences > 0, owned.dtype)[..., None], 1)
        # An object that owns a single point explains nothing, and should be absent.
        surprise = ops.binary_crossentropy(
            ops.cast(counts >= 2, owned.dtype), objects["logit"], from_logits=True
        )
        return {
            "point_nll": -ops.sum(presences * log_likelihoods, 1),
            "lone_points": ops.sum(ops.cast(counts >= 1, owned.dtype) * surprise, 1),
            "deformation": 0.5 * ops.sum(ops.square(objects["deformations"]), (1, 2, 3)),
            **prior_sparsity(objects["activation"], self.objects_per_example, self.num_classes),
        }

    def get_config(self) -> Config:
        return {**constructor_config(self), **super().get_config()}

    def _explain(self, points: Any, presences: Any, objects: Capsules) -> tuple[Tensor, Tensor]:
        points = ops.cast(points, at_least_float32(self.compute_dtype))
        points = bounded(ops.where(ops.cast(presences, points.dtype)[..., None] > 0, points, 0.0))
        places = objects["votes"][..., 2::3]
        return point_mixture(points, places, objects["vote_scales"], objects["vote_log_presences"])

    def _own_output(self) -> keras.KerasTensor:
        return self.encoder.output["activation"]

    def _checked_data(self, data: Preview) -> Any:
        # A stream's batches are checked as they are traced.
        if keras.tree.is_nested(data.x) or data.inputs is data.x:
            self._checked(data.x)
        return data.x

    def _check_batch_size(self, size: int) -> None:
        check_batch_covers_classes(size, self.num_classes, self.term_weights)

    def _checked(self, inputs: Any) -> Sequence[Tensor]:
        if isinstance(inputs, Mapping) and set(inputs) == {"points", "presences"}:
            inputs = [inputs["points"], inputs["presences"]]
        wanted = [(self.num_points, 2), (self.num_points,)]
        found = [tuple(getattr(each, "shape", ())[1:]) for each in keras.tree.flatten(inputs)]
        if isinstance(inputs, Mapping) or found != wanted:
            fix = "Pass arrays, such as `sets.x`; a dataset for `fit` must yield such dicts."
            if list(map(len, found)) == [2, 1]:
                fix = "Set `num_points` to the largest set, and pad the others with presences of 0."
            raise ValueError(
                "ConstellationAutoencoder expects [points, presences], or a dict of 'points' and "
                f"'presences', whose samples have the shapes {wanted}. Received: {found[:3]}. {fix}"
            )
        return list(inputs)
