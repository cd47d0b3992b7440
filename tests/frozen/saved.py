"""The models whose files are frozen: the conformance table, and what it leaves out."""

import contextlib
import functools
from pathlib import Path
from unittest import mock

import keras
import numpy as np

import keras_capsules as kc
from tests.conformance.table import CASES, Case, Fresh, Values, small_backbone
from tests.distribute.families import FAMILIES, data
from tests.layers.stacked.samples import stacked

FILES = Path(__file__).with_name("files")
_TINY = {"filters": 2, "primary_capsules": 2, "primary_dim": 4, "capsule_dim": 4}


def masked_sequence():
    tokens = keras.Input((6,), dtype="int32")
    words = keras.layers.Embedding(3, 4, keras.initializers.RandomNormal(0, 1), mask_zero=True)
    x = kc.layers.PrimaryCapsule1D(2, 4, 2)(words(tokens))
    x = kc.layers.FlattenCapsules()(kc.layers.ConvCapsule1D(2, 4, 2, strides=2, padding="same")(x))
    return keras.Model(tokens, kc.CapsuleLayer(3, 4, share_weights=True)(x))


def accurate_recipe():
    return kc.models.compact_capsnet((18, 18, 1), 3, stem="pooled", **_TINY)


def photos_recipe():
    model = kc.models.compact_capsnet((18, 18, 3), 3, stem="residual", **_TINY)
    model.threshold = 0.5
    return model


def defect_scorer():
    sizes = {"primary_capsules": 2, "conv_capsules": 2, "decoder_units": 4}
    network = kc.anomaly.feature_autoencoder(small_backbone(), input_shape=(16, 16, 1), **sizes)
    return kc.anomaly.Scorer(network, method="heat_map", threshold=0.5)


def backbone_in_our_class():
    """The table's file has its backbone in Keras's `Functional`."""
    return kc.models.backbone_capsnet(small_backbone(), 3, input_shape=(8, 8, 3), capsule_dim=4)


_IMAGES = {**_TINY, "input_shape": (8, 8, 1), "num_classes": 3}
_SCORED = Fresh(functools.partial(kc.models.compact_capsnet, **_IMAGES, decoder=True))
ROWS = {
    case.id: case
    for case in [
        *CASES,
        Case(masked_sequence, Values((6,), classes=3)),
        Case(kc.models.compact_cnn, Values((8, 8, 1)), _IMAGES),
        Case(accurate_recipe, Values((18, 18, 1))),
        Case(
            kc.anomaly.Scorer,
            Values((8, 8, 1)),
            {"model": _SCORED, "method": "reconstruction", "threshold": 0.5},
        ),
        Case(photos_recipe, Values((18, 18, 3))),
        Case(defect_scorer, Values((16, 16, 1))),
        Case(kc.models.CapsuleClusterer, Values((8, 8, 1)), {"autoencoder": Fresh(stacked)}),
        Case(backbone_in_our_class, Values((8, 8, 3))),
    ]
}

DESCRIPTION = {"input_scale": 0.25, "input_offset": -1.0}
TRAIN = ["--data", "digits", "--epochs", 2, "--validation-split", 0.1, "--augment", "shift"]


def trained_once(name):
    """Returns a row's model. Ready ones bring their loss, metrics and optimizer's state."""
    model = ROWS[name].model()
    if name in FAMILIES:
        model.compile("adam", metrics=_metrics(model))
        model.train_on_batch(*data(name, 4))
    elif name == "accurate_recipe":
        model.compile(kc.optimizers.ConvMuon())
        model.train_on_batch(ROWS[name].sample(3), np.arange(3))
    # Equal weights could be swapped on loading, and nobody would know.
    rng = np.random.default_rng(0)
    model.set_weights([x + rng.uniform(0, 0.05, x.shape) for x in model.get_weights()])
    return model


def outputs(model, x):
    """All that the weights decide: calling a classifier does not run its decoder."""
    seen = x[0] if isinstance(model, kc.models.TransformingAutoencoder) else x
    results = [model(x), model.encode(seen) if hasattr(model, "encode") else []]
    has_decoder = hasattr(model, "reconstruct") and getattr(model, "decoder", True) is not None
    return keras.tree.flatten([*results, model.reconstruct(x) if has_decoder else []])


@contextlib.contextmanager
def tiny_command():
    """Makes `keras-capsules train` write files that are small enough to keep."""
    build = kc.models.compact_capsnet
    with mock.patch.object(kc.models, "compact_capsnet", functools.partial(build, **_TINY)):
        yield


def _metrics(model):
    if isinstance(model, kc.models.CapsuleClassifier):
        return [kc.metrics.AllRightAccuracy()]
    if isinstance(model, kc.models.CapsuleSegmenter):
        return [kc.metrics.Dice(3, [1, 2], ignore_class=255)]
    if isinstance(model, kc.models.VisualTextualSegmenter):
        return [getattr(kc.metrics, each)() for each in kc.metrics.__all__ if "IoU" in each]
    return None
