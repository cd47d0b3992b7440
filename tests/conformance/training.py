"""Three training steps of a ready model, whose losses no backend or device count may change."""

import json

import keras
import numpy as np

import keras_capsules as kc
from keras_capsules._common.backend import device_kind
from tests.distribute.families import compiled, data

TOLERANCE = 1e-4
# The last batch has five samples, which eight devices cannot share evenly.
_SAMPLES, _BATCH_SIZE = 21, 8


def three_steps(name, model):
    """Returns the epoch's logs, those of an evaluation after it, and how far the weights moved."""
    x, y = data(name, _SAMPLES)
    labelled = (x, np.zeros(_SAMPLES) if y is None else y)
    options = {"sample_weight": np.linspace(0.5, 1.5, _SAMPLES), "batch_size": _BATCH_SIZE}
    before = model.get_weights()
    history = model.fit(*labelled, **options, shuffle=False, verbose=0).history
    after = model.evaluate(*labelled, batch_size=_SAMPLES, return_dict=True, verbose=0)
    moves = [np.ravel(new - old) for new, old in zip(model.get_weights(), before, strict=True)]
    return {
        **{key: values[0] for key, values in history.items()},
        **{f"{key} afterwards": value for key, value in after.items()},
        "distance moved": float(np.linalg.norm(np.concatenate(moves))),
    }


def record(name, path):
    # On TensorFlow, Keras takes the norm of an embedding's gradient before it adds up the rows
    # of a repeated word, and so clips a little differently.
    limit = None if name.startswith("VisualTextual") else 1.0
    model = compiled(name, keras.optimizers.SGD(0.01, momentum=0.5, global_clipnorm=limit))
    model.optimizer.build(model.trainable_variables)
    model.save(path.with_suffix(".keras"))
    outcome = three_steps(name, model)
    assert outcome["distance moved"] > 10 * TOLERANCE
    path.with_suffix(".json").write_text(json.dumps(outcome))


def check(name, path):
    """Returns the largest relative difference in the loss."""
    expected, differences = json.loads(path.with_suffix(".json").read_text()), []
    strategies = [kc.distribute.get_strategy("default")]
    if keras.backend.backend() == "jax":
        # The CPU is split into eight devices, but a GPU may be the only one.
        count = 8 if device_kind() == "cpu" else len(keras.distribution.list_devices())
        strategies.append(kc.distribute.get_strategy())
        assert strategies[1].num_replicas_in_sync == count
    for strategy in strategies:
        with strategy.scope():
            model = keras.saving.load_model(path.with_suffix(".keras"))
        assert model.jit_compile == (keras.backend.backend() == "jax")
        found = three_steps(name, model)
        assert found.keys() == expected.keys()
        for key in expected:
            np.testing.assert_allclose(found[key], expected[key], TOLERANCE, 1e-6, err_msg=key)
        differences.append(abs(found["loss afterwards"] / expected["loss afterwards"] - 1))
    kc.distribute.local_copy(model).save(path.with_suffix(f".{keras.backend.backend()}.keras"))
    return max(differences)


def check_return(name, path):
    """Back on TensorFlow, what the other backends saved has its weights and its optimizer."""
    expected = json.loads(path.with_suffix(".json").read_text())
    files = sorted(path.parent.glob(f"{path.name}.*.keras"))
    assert files
    x, y = data(name, _SAMPLES)
    for file in files:
        model = keras.saving.load_model(file)
        assert int(model.optimizer.iterations.numpy()) == 3
        assert not model.jit_compile
        loss = model.evaluate(x, y, batch_size=_SAMPLES, return_dict=True, verbose=0)["loss"]
        np.testing.assert_allclose(loss, expected["loss afterwards"], TOLERANCE)
