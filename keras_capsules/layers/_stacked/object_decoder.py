"""Object capsules, which predict where their parts are."""

import math
from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from keras_capsules._common.arguments import number, one_of, positive_int, positive_number
from keras_capsules._common.saving import constructor_config, saveable
from keras_capsules._common.types import Config, Shape, Tensor
from keras_capsules.layers._common.dict_output import dict_output
from keras_capsules.layers._stacked.affine import affine_map, compose
from keras_capsules.layers._stacked.base import Float32Layer, bounded, noisy
from keras_capsules.ops._reductions import log_sigmoid, softplus


@saveable
class ObjectCapsuleDecoder(Float32Layer):
    """Turns each of several vectors into an object: a pose, a presence and votes for its parts.

        vote = object's pose @ affine(learned relation + deformation)

    Every object has its own two networks, and all objects' run as one batched product.

    Args:
        num_votes: How many parts each object predicts.
        transformation: `"affine"`, or `"similarity"` for poses without shear or stretch.
        hidden_units: Those of each network.
        code_dim: The width between the two networks.
        min_vote_scale: The least standard deviation of a vote. If it is far below the votes'
            errors, an object gains more from one exact vote than from a whole shape.
        noise: In training, the presence logits move by up to this much.
        seed: Makes that repeatable.

    Input shape:
        `(batch, objects, features)`.

    Output shape:
        A dict. Poses are the top two rows of 3x3 matrices.
        `"pose"`: `(batch, objects, 6)`.
        `"activation"`: `(batch, objects)`, the presence of the object's most present vote.
        `"logit"`: `(batch, objects)`, the object's own factor in its votes' presences.
        `"votes"` and their `"deformations"`: `(batch, objects, num_votes, 6)`.
        `"vote_log_presences"` and `"vote_scales"`: `(batch, objects, num_votes)`.

    Example:
        >>> kc.layers.ObjectCapsuleDecoder(4)(np.ones((2, 3, 8)))["votes"].shape
        TensorShape([2, 3, 4, 6])

    Reference:
        Kosiorek, Sabour, Teh and Hinton, "Stacked Capsule Autoencoders", 2019.
    """

    output = dict_output(
        "pose", "activation", "logit", "votes", "deformations", "vote_log_presences", "vote_scales"
    )

    def __init__(
        self,
        num_votes: int,
        *,
        transformation: str = "affine",
        hidden_units: int = 128,
        code_dim: int = 32,
        min_vote_scale: float = 0.01,
        noise: float = 2.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.noise, self.seed = number("noise", noise), seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.num_votes = positive_int("num_votes", num_votes)
        self.transformation = one_of("transformation", transformation, ["affine", "similarity"])
        self.hidden_units = positive_int("hidden_units", hidden_units)
        self.code_dim = positive_int("code_dim", code_dim)
        self.min_vote_scale = positive_number("min_vote_scale", min_vote_scale)
        self.input_spec = keras.InputSpec(ndim=3)

    def build(self, input_shape: Shape) -> None:
        _, objects, features = input_shape
        if objects is None or features is None:
            raise ValueError(
                "ObjectCapsuleDecoder needs to know the numbers of objects and features. "
                f"Received: input of shape {tuple(input_shape)}."
            )
        self.input_spec = keras.InputSpec(shape=(None, objects, features))
        votes, hidden = self.num_votes, self.hidden_units
        sizes = [(features, hidden), (hidden, self.code_dim), (self.code_dim + 1, hidden)]
        self.kernels = [
            self.add_weight(
                name=f"kernel_{index}",
                shape=(objects, inputs, outputs),
                initializer=keras.initializers.TruncatedNormal(stddev=inputs**-0.5),
            )
            for index, (inputs, outputs) in enumerate([*sizes, (hidden, 8 * votes + 7)])
        ]
        # The last bias leaves out the deformations, since `relations` acts as their bias.
        self.biases = [
            self.add_weight(name=f"bias_{index}", shape=(objects, 1, units), initializer="zeros")
            for index, units in enumerate([hidden, self.code_dim, hidden, 2 * votes + 7])
        ]
        limit = math.sqrt(6 / (objects * (votes + 6)))
        self.relations = self.add_weight(
            name="relations",
            shape=(objects, votes, 6),
            initializer=keras.initializers.RandomUniform(-limit, limit),
        )

    def call(self, inputs: Tensor, training: bool = False) -> Mapping[str, Tensor]:
        kernels, biases, count = self.kernels, self.biases, self.num_votes
        hidden = ops.relu(ops.matmul(ops.swapaxes(bounded(inputs), 0, 1), kernels[0]) + biases[0])
        code = ops.matmul(hidden, kernels[1]) + biases[1]
        code = ops.concatenate([code, ops.ones_like(code[..., :1])], -1)
        hidden = ops.relu(ops.matmul(code, kernels[2]) + biases[2])
        outputs = ops.swapaxes(ops.matmul(hidden, kernels[3]), 0, 1)

        deformations, rest = ops.split(outputs, [6 * count], -1)
        raw_pose, logit, vote_logits, raw_scales = ops.split(
            rest + ops.squeeze(biases[3], 1), [6, 7, 7 + count], -1
        )
        deformations = ops.reshape(deformations, (-1, *self.relations.shape))
        similarity = self.transformation == "similarity"
        pose = affine_map(raw_pose, similarity=similarity)
        relations = affine_map(self.relations + deformations, similarity=similarity)
        noise = self.noise if training else 0
        logit, vote_logits = (noisy(x, noise, self.seed_generator) for x in (logit, vote_logits))
        log_presences = log_sigmoid(logit) + log_sigmoid(vote_logits)
        return {
            "pose": pose,
            "activation": ops.exp(ops.max(log_presences, -1, initial=-math.inf)),
            "logit": ops.squeeze(logit, -1),
            "votes": compose(ops.expand_dims(pose, 2), relations),
            "deformations": deformations,
            "vote_log_presences": log_presences,
            "vote_scales": softplus(raw_scales + 0.5) + self.min_vote_scale,
        }

    def compute_output_shape(self, input_shape: Shape) -> Mapping[str, Shape]:
        objects = tuple(input_shape[:2])
        votes = (*objects, self.num_votes)
        return {
            "pose": (*objects, 6),
            "activation": objects,
            "logit": objects,
            "votes": (*votes, 6),
            "deformations": (*votes, 6),
            "vote_log_presences": votes,
            "vote_scales": votes,
        }

    def get_config(self) -> Config:
        return {**super().get_config(), **constructor_config(self)}
