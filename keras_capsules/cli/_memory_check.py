"""Refuses a training step that cannot fit, before the system would kill it."""

import math

import keras

from keras_capsules._common.memory import memory_shortage
from keras_capsules.layers import CapsuleLayer
from keras_capsules.models._backbones import inner_network

# The weights, their gradients, and Adam's two averages.
_COPIES_OF_WEIGHTS = 4
# A measured step of dense routing peaks at three to four times the size of its votes.
_COPIES_OF_VOTES = 3


def check_step_fits(model: keras.Model, name: str, batch_size: int) -> None:
    """Underestimates the memory on purpose, so that it refuses nothing that could run."""
    layers = inner_network(model).layers
    outputs = sum(
        math.prod(side or 1 for side in x.shape[1:])
        for each in layers
        for x in keras.tree.flatten(each.output)
    )
    votes = sum(
        math.prod(each.input.shape[1:-1]) * each.num_capsules * each.capsule_dim
        for each in layers
        if isinstance(each, CapsuleLayer) and not each.share_weights
    )
    per_image = outputs + _COPIES_OF_VOTES * votes
    if gap := memory_shortage(
        4 * (_COPIES_OF_WEIGHTS * model.count_params() + batch_size * per_image)
    ):
        other = "" if name.startswith("compact_") else ", or choose --model compact_capsnet"
        classes = "".join(f", with {x:,} classes to route to," for x in model.output_shape[1:])
        raise ValueError(
            f"Training {name} on {batch_size:,} images of {model.input_shape[1:]} at a time"
            f"{classes} needs {gap}. Lower --image-size or --batch-size{other}."
        )
