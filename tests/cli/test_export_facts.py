"""`export --data` stores a scale and class names only if they are stated, or labels prove them."""

import keras
import numpy as np
import pytest

import keras_capsules as kc
from keras_capsules.cli import _results
from keras_capsules.export import ExportWarning, TFLiteModel
from tests.cli.commands import command, train

AS_KERAS_SORTS = sorted(map(str, range(1, 11)))


@pytest.fixture
def save(trained_model, digits, tmp_path, monkeypatch):
    """Saves a user's own model, which says nothing of its scale or its classes."""

    def save(*ahead, names=tuple("abcdefghij"), count=None):
        layers = [*ahead, trained_model.encoder, kc.layers.CapsuleActivation()]
        keras.Sequential([keras.Input((8, 8, 1)), *layers]).save("own.keras")
        # Sorted by class, as archives often are.
        rows = np.argsort(digits.y_test)[:count]
        np.savez("data.npz", x=digits.x_test[rows], y=np.array(names)[digits.y_test[rows]])

    monkeypatch.chdir(tmp_path)
    return save


def export(*flags):
    return command("export", "own.keras", "--data", "data.npz", *flags)


def stored():
    file = TFLiteModel("own.tflite")
    return file.input_scale, file.class_names


def test_what_the_labels_confirm_is_stored(save, capsys):
    save()
    assert export() == 0
    assert stored() == (1 / 255, list("abcdefghij"))
    assert "accuracy: Keras 9" in capsys.readouterr().out


@pytest.mark.release
def test_rescaling_inside_the_model(save, tmp_path, capsys):
    save(keras.layers.Rescaling(1 / 255))
    assert export() == 1
    assert "with --input-scale 1." in capsys.readouterr().err
    assert not (tmp_path / "own.tflite").exists()
    assert export("--input-scale", 1) == 0
    assert stored()[0] == 1
    with pytest.warns(
        UserWarning, match="does not say how|if the data runs from 0 to 255"
    ) as caught:
        assert command("evaluate", "own.keras", "--data", "data.npz", "--split", "all") == 0
    assert len(caught) == 2


@pytest.mark.release
def test_folders_that_keras_sorts_as_text(save, capsys):
    save(names=AS_KERAS_SORTS)
    assert export() == 1
    assert str(AS_KERAS_SORTS) in capsys.readouterr().err
    with pytest.warns(UserWarning, match="does not say how|in the order"):
        assert export("--min-agreement", 0) == 0
    assert stored() == (None, None)
    assert export("--class-names", *AS_KERAS_SORTS, "--overwrite") == 0
    assert stored() == (1 / 255, AS_KERAS_SORTS)


def test_a_top_class_that_is_right_on_any_scale_confirms_none(save, digits):
    save()
    means = np.stack([digits.x_train[digits.y_train == x].mean(0).ravel() for x in range(10)], 1)
    head = keras.layers.Dense(10, "softmax", use_bias=False)
    layers = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), head]
    model = keras.Sequential([keras.Input((8, 8, 1)), *layers])
    model.set_weights([10 * means / np.linalg.norm(means, axis=0)])
    model.save("own.keras")
    with pytest.warns(UserWarning, match=r"does not say how to scale pixels \([^)]*\)\.$"):
        assert export() == 0
    assert stored() == (None, list("abcdefghij"))


@pytest.mark.release
def test_an_offset_alone_states_the_default_scale(save):
    save(keras.layers.Rescaling(1, 0.5))
    assert export("--input-offset", -0.5) == 0
    assert stored()[0] == 1 / 255


def test_predict_notices_a_named_model_of_raw_pixels(save, digits):
    model = kc.models.compact_capsnet((8, 8, 1), 10)
    for _ in range(30):
        model(255 * digits.x_train[:16], training=True)
    model.class_names = list("abcdefghij")
    model.save("raw.keras")
    np.save("images.npy", digits.x_test[:8])
    with pytest.warns(UserWarning, match="seems trained on another scale"):
        assert command("predict", "raw.keras", "images.npy") == 0


def test_without_usable_labels_nothing_is_guessed(save):
    save(names=tuple("ababababab"))
    with pytest.warns(UserWarning, match="does not say how to scale pixels"):
        assert export() == 0
    assert stored() == (None, None)


@pytest.mark.release
def test_training_is_as_loud_as_python_about_a_poor_file(folder, monkeypatch):
    """Calibration on dimmed images ruins the file, and leaves the model's accuracy intact."""

    def dimmed(*args, calibration_data, **options):
        return to_tflite(*args, calibration_data=calibration_data / 200, **options)

    to_tflite = _results.export.to_tflite
    monkeypatch.setattr(_results.export, "to_tflite", dimmed)
    with pytest.warns(ExportWarning, match="clips it to|another scale") as caught:
        assert train("--data", folder, "--epochs", 8) == 0
    assert "poor agreement" in str(caught[-1].message)
    assert not any("epochs" in str(each.message) for each in caught)
