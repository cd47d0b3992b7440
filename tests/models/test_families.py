"""One ready model of each family trains with `fit`, and its TFLite file computes the same."""

import numpy as np
import pytest

import keras_capsules as kc
from tests.distribute.families import compiled, data, families

# `tests/export` takes `compact_capsnet` through every mode, and `test_anomaly.py` a scorer.
ONE_OF_EACH = families(
    "efficient_capsnet",
    "deepcaps",
    "matrix_capsnet",
    "group_capsnet",
    "steerable_capsnet",
    "TransformingAutoencoder",
    "StackedCapsuleAutoencoder",
    "VisualTextualSegmenter",
)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_trains_and_exports(name, tmp_path):
    model, (x, y) = compiled(name), data(name, 8)
    before = [each.numpy() for each in model.trainable_weights]
    losses = model.fit(x, y, epochs=3, verbose=0).history["loss"]
    assert np.isfinite(losses).all()
    has_moved = [
        np.any(new.numpy() != old) for new, old in zip(model.trainable_weights, before, strict=True)
    ]
    assert np.mean(has_moved) > 0.75

    report = kc.export.to_tflite(model, tmp_path / "model.tflite", verification_data=x)
    assert report.max_error < 1e-4
