import keras
import numpy as np

import keras_capsules as kc
from tests.support import to_numpy

PART_SIZES = {"num_parts": 4, "filters": (8, 8), "strides": 1, "feature_dim": 3, "template_size": 4}
OBJECT_SIZES = {"num_layers": 1, "hidden_dim": 8, "object_dim": 6, "object_units": 8}


def stacked(shape=(8, 8, 1), **arguments):
    sizes = {**PART_SIZES, **OBJECT_SIZES, "num_objects": 5, "num_classes": 2}
    return kc.models.StackedCapsuleAutoencoder(shape, **{**sizes, **arguments})


def constellation(**arguments):
    return kc.models.ConstellationAutoencoder(**{**OBJECT_SIZES, **arguments})


def perturbed(layer, rng, scale=0.2):
    """Leaves no weight at zero."""
    layer.set_weights([w + scale * rng.standard_normal(np.shape(w)) for w in layer.get_weights()])
    return layer


def sample(batch, index):
    return keras.tree.map_structure(lambda each: each[index], to_numpy(batch))
