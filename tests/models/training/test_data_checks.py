import keras
import numpy as np
import pytest

import keras_capsules as kc
from tests.models.tiny import X, Y, tiny_classifier, weights_after_fit
from tests.support import assert_close, tf


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.x[4 * index : 4 * index + 4], self.y[4 * index : 4 * index + 4]


def as_dataset(x, y):
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(4)


def as_generator(x, y):
    return (Batches(x, y)[index] for index in range(3))


ENTRY_POINTS = {
    "arrays": lambda model, x, y: model.fit(x, y),
    "tensors": lambda model, x, y: model.fit(tf.constant(x), tf.constant(y)),
    "dataset": lambda model, x, y: model.fit(as_dataset(x, y)),
    "generator": lambda model, x, y: model.fit(as_generator(x, y)),
    "py_dataset": lambda model, x, y: model.fit(Batches(x, y)),
    "validation": lambda model, x, y: model.fit(X, Y, validation_data=(x, y)),
    "validation_dataset": lambda model, x, y: model.fit(X, Y, validation_data=as_dataset(x, y)),
    "evaluate": lambda model, x, y: model.evaluate(x, y),
    "train_on_batch": lambda model, x, y: model.train_on_batch(x, y),
    "test_on_batch": lambda model, x, y: model.test_on_batch(x, y),
}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, Y + 1, "from 0 to 2. Received: 3 for sample 2"),
        (X, np.eye(4)[Y], r"shape \(batch, 3\)"),
        (X, Y.astype(str), "Labels must be numbers"),
        ((X * 255).astype("uint8"), Y, r"values from 0 to 254.*x / 255"),
    ],
    ids=["range", "width", "strings", "pixels"],
)
def test_bad_data_is_refused_before_any_step(entry_point, x, y, message):
    model = tiny_classifier()
    with pytest.raises(ValueError, match=message):
        ENTRY_POINTS[entry_point](model, x, y)
    assert model.optimizer.iterations.numpy() == 0


def test_missing_labels():
    with pytest.raises(ValueError, match=r"pass `y`.*no labels"):
        tiny_classifier().fit(X)


def test_checking_a_generator_loses_no_batch():
    expected = weights_after_fit(tiny_classifier(), X, Y, batch_size=4)
    trained = weights_after_fit(tiny_classifier(), as_generator(X, Y), steps_per_epoch=3)
    assert_close(trained, expected)


def test_wrong_label_late_in_a_stream_stops_training():
    labels = np.append(Y[:-1], 7)
    with pytest.raises(tf.errors.InvalidArgumentError, match="whole_numbers_from_0_to_2"):
        weights_after_fit(tiny_classifier(), as_dataset(X, labels))


def test_wrong_label_under_xla_shows_in_the_loss_and_spares_the_weights():
    model = tiny_classifier(jit_compile=True)
    weights = weights_after_fit(model, as_dataset(X, np.append(Y[:-1], 7)))
    assert np.isnan(model.history.history["loss"][0])
    assert all(np.isfinite(each).all() for each in weights)


def test_standardised_pixels_get_a_warning():
    with pytest.warns(UserWarning, match="Rescale the images") as caught:
        tiny_classifier().evaluate((X - X.mean()) / X.std(), Y, verbose=0)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("build", [kc.models.capsnet, kc.models.compact_capsnet])
def test_ready_models_with_a_decoder_check_pixels(build):
    model = build((17, 17, 1), 2, decoder=True, filters=2)
    model.compile()
    with pytest.raises(ValueError, match="x / 255"):
        model.fit(np.full((2, 17, 17, 1), 255), np.arange(2))


@pytest.mark.release
def test_without_a_decoder_any_scale_learns(digits):
    model = kc.models.compact_capsnet(digits.input_shape, 10)
    model.compile(metrics=["accuracy"])
    model.fit((digits.x_train * 255).astype("uint8"), digits.y_train, epochs=3, verbose=0)
    assert model.evaluate((digits.x_test * 255).astype("uint8"), digits.y_test, verbose=0)[1] > 0.9


def read_once(x, y):
    batches = as_generator(x, y)
    signature = (tf.TensorSpec((None, *x.shape[1:])), tf.TensorSpec((None, *y.shape[1:])))
    return tf.data.Dataset.from_generator(lambda: batches, output_signature=signature)


def test_a_dataset_that_can_be_read_once_loses_no_batch():
    expected = weights_after_fit(tiny_classifier(), X, Y, batch_size=4)
    assert_close(weights_after_fit(tiny_classifier(), read_once(X, Y), steps_per_epoch=3), expected)


def test_a_dataset_of_unknown_length_is_checked_as_it_is_read():
    model = tiny_classifier(jit_compile=True)
    with pytest.raises(tf.errors.InvalidArgumentError, match="x / 255"):
        weights_after_fit(model, read_once(255 * X, Y))
    with pytest.raises(ValueError, match=r"shape \(batch, 3\)"):
        model.fit(read_once(X, np.eye(4)[Y]))
    assert model.optimizer.iterations.numpy() == 0


def test_unbatched_dataset():
    with pytest.raises(ValueError, match=r"\.batch\(32\)"):
        tiny_classifier().fit(as_dataset(X, Y).unbatch())


def test_validation_labels_in_another_form():
    with pytest.raises(ValueError, match=r"same form.*\(12, 3\) and \(12,\)"):
        tiny_classifier().fit(X, np.eye(3)[Y], validation_data=(X, Y))
