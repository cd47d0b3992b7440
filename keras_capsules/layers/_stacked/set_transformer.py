"""The Set Transformer of Lee et al., for sets whose members may be absent."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_capsules._common.arguments import one_of, positive_int
from keras_capsules._common.saving import constructor_config, saveable
from keras_capsules._common.types import Config, Shape, Tensor, shapes_of
from keras_capsules.layers._stacked.base import Float32Layer, bounded
from keras_capsules.ops._reductions import largest

_MASKED_LOGIT = -1e30


@saveable
class SetTransformer(Float32Layer):
    """Sums up a set, in any order, as a fixed number of vectors.

    Members attend to each other, and then learned queries attend to them. A member whose
    presence is zero has no effect.

    Args:
        num_outputs: How many vectors to give.
        output_dim: Their width.
        num_layers: Rounds of attention among the members.
        num_heads: Heads in each attention.
        hidden_dim: A member's width during those rounds.
        presence_attention: `"log"` weighs each key by its presence. `"reference"` attends
            only to the most present keys, as the code of Kosiorek et al. does. They agree on
            presences of 0 and 1.

    Input shape:
        `[members, presences]`: `(batch, members, features)` and `(batch, members)`, in 0..1.

    Output shape:
        `(batch, num_outputs, output_dim)`.

    Example:
        >>> kc.layers.SetTransformer(3, 8)([np.ones((2, 11, 2)), np.ones((2, 11))]).shape
        TensorShape([2, 3, 8])

    Reference:
        Lee, Lee, Kim, Kosiorek, Choi and Teh, "Set Transformer", 2019.
    """

    def __init__(
        self,
        num_outputs: int,
        output_dim: int,
        *,
        num_layers: int = 3,
        num_heads: int = 1,
        hidden_dim: int = 16,
        presence_attention: str = "log",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_outputs = positive_int("num_outputs", num_outputs)
        self.output_dim = positive_int("output_dim", output_dim)
        self.num_layers = positive_int("num_layers", num_layers)
        self.num_heads = positive_int("num_heads", num_heads)
        self.hidden_dim = positive_int("hidden_dim", hidden_dim)
        self.presence_attention = one_of(
            "presence_attention", presence_attention, ["log", "reference"]
        )

    def build(self, input_shape: Sequence[Shape]) -> None:
        self._features = _feature_count(input_shape)
        self.embedding = self._dense("embedding", self._features, self.hidden_dim)
        self.blocks = [
            _Block(
                self.hidden_dim, self.num_heads, name=f"block_{index}", **self._sublayer_options()
            )
            for index in range(self.num_layers)
        ]
        self.projection = self._dense("projection", self.hidden_dim, self.output_dim)
        self.queries = self.add_weight(name="queries", shape=(self.num_outputs, self.output_dim))
        self.pooling = _Attention(
            self.output_dim, self.num_heads, name="pooling", **self._sublayer_options()
        )

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        _feature_count(shapes_of(inputs), self._features)
        members, presences = inputs
        key_bias = self._key_bias(presences)[:, None, None]
        presences = presences[..., None]
        # Absent members are zeroed first, since padding may hold anything, even NaN.
        members = self.embedding(bounded(ops.where(presences > 0, members, 0.0)))
        for block in self.blocks:
            members = block(members, presences, key_bias)
        return self.pooling(self.queries[None], self.projection(members), key_bias)

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        _feature_count(input_shape)
        return (input_shape[0][0], self.num_outputs, self.output_dim)

    def get_config(self) -> Config:
        return {**super().get_config(), **constructor_config(self)}

    def _key_bias(self, presences: Tensor) -> Tensor:
        if self.presence_attention == "reference":
            return ops.cast(presences < largest(presences, 1), self.compute_dtype) * _MASKED_LOGIT
        return ops.where(presences > 0, ops.log(ops.relu(presences) + 1e-9), _MASKED_LOGIT)


class _Attention(Float32Layer):
    def __init__(self, width: int, num_heads: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_heads, self.head_dim = num_heads, math.ceil(width / num_heads)
        joined = num_heads * self.head_dim
        # Weights need distinct paths, since on torch Keras clears one gradient for each path.
        with keras.name_scope(self.name):
            self.to_query = self._dense("to_query", width, joined)
            self.to_key = self._dense("to_key", width, joined)
            self.to_value = self._dense("to_value", width, joined)
            self.to_output = self._dense("to_output", joined, width)
        self.built = True

    def call(self, queries: Tensor, members: Tensor, key_bias: Tensor) -> Tensor:
        scaled = self._by_head(self.to_query(queries) * self.head_dim**-0.5)
        logits = ops.matmul(scaled, ops.swapaxes(self._by_head(self.to_key(members)), 2, 3))
        mixed = ops.matmul(ops.softmax(logits + key_bias), self._by_head(self.to_value(members)))
        mixed = ops.swapaxes(mixed, 1, 2)
        shape = (*ops.shape(mixed)[:2], self.num_heads * self.head_dim)
        return self.to_output(ops.reshape(mixed, shape))

    def _by_head(self, values: Tensor) -> Tensor:
        shape = (*ops.shape(values)[:2], self.num_heads, self.head_dim)
        return ops.swapaxes(ops.reshape(values, shape), 1, 2)


class _Block(Float32Layer):
    def __init__(self, width: int, num_heads: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        with keras.name_scope(self.name):
            self.attention = _Attention(
                width, num_heads, name="attention", **self._sublayer_options()
            )
            self.first_norm = self._norm("first_norm", width)
            self.expansion = self._dense("expansion", width, 2 * width, "relu")
            self.contraction = self._dense("contraction", 2 * width, width)
            self.second_norm = self._norm("second_norm", width)
        self.built = True

    def call(self, members: Tensor, presences: Tensor, key_bias: Tensor) -> Tensor:
        mixed = self.first_norm(presences * (members + self.attention(members, members, key_bias)))
        return self.second_norm(mixed + self.contraction(self.expansion(mixed)))

    def _norm(self, name: str, width: int) -> keras.layers.Layer:
        layer = keras.layers.LayerNormalization(epsilon=1e-5, name=name, **self._sublayer_options())
        layer.build((None, None, width))
        return layer


def _feature_count(shapes: Any, built_for: int | None = None) -> int:
    is_pair = isinstance(shapes, list | tuple) and len(shapes) == 2
    if is_pair and all(hasattr(each, "__len__") for each in shapes):
        members, presences = map(tuple, shapes)
        if (len(members), len(presences)) == (3, 2):
            sizes_agree = members[1] == presences[1] or None in (members[1], presences[1])
            if sizes_agree and members[2] and built_for in (None, members[2]):
                return int(members[2])
    raise ValueError(
        "SetTransformer expects [members, presences], of shapes (batch, members, "
        f"{built_for or 'features'}) and (batch, members). Received: shapes {shapes}. If every "
        "member is there, pass ones as the presences."
    )
