import keras
import numpy as np
import pytest

import keras_capsules as kc
from tests.models.video.samples import segmenter
from tests.support import only_on

VIDEO, MASK = np.zeros((2, 3, 8, 12, 3)), np.zeros((2, 3, 8, 12))
X = {"video": VIDEO, "sentence": ["red", "blue"]}
Y = {"mask": MASK, "label": [0, 1]}


@pytest.fixture(scope="module")
def model():
    model = segmenter()
    model.compile()
    return model


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (VIDEO, "a dict of 'video' and 'sentence'"),
        ({**X, "video": VIDEO[:, :2]}, r"shape \(3, 8, 12, 3\).*Resize"),
        ({**X, "video": [VIDEO[0], VIDEO[0, :2]]}, "'video' must have one shape"),
        ({**X, "sentence": [[2, 3], [2]]}, "'sentence' must have one shape"),
        ({"video": VIDEO[0], "sentence": "red"}, "Add the batch axis"),
        ({**X, "video": VIDEO[0]}, "Add the batch axis"),
        ({**X, "sentence": "red"}, "one string for each clip"),
        ({**X, "sentence": ["red"]}, "2 clips and 1 sentences"),
        ({**X, "sentence": ["red", None]}, "strings alone"),
        ({**X, "sentence": np.ones((2, 3))}, "5 token numbers"),
        ({**X, "sentence": np.full((2, 5), 6)}, "from 0 to 5. Received: 6"),
    ],
)
def test_wrong_inputs(model, x, message):
    for run in (model, model.predict, model.encode, lambda x: model.fit(x, Y)):
        with pytest.raises(ValueError, match=message):
            run(x)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (None, "a dict of 'mask', 'label'"),
        (MASK, "num_classes=1"),
        ({**Y, "weights": [1, 1]}, "'weights'"),
        ({**Y, "mask": MASK[:, 0]}, "a 'frame_weight' of 0"),
        ({**Y, "mask": MASK + 255}, "from 0 to 1"),
        ({**Y, "label": [0, 2]}, "from 0 to 1. Received: 2"),
        ({**Y, "label": [0]}, "as many of each"),
        ({**Y, "frame_weight": [1, 1]}, r"the shape \(3,\)"),
        ({**Y, "frame_weight": -np.ones((2, 3))}, "0 or more"),
    ],
)
def test_wrong_targets(model, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)
    with pytest.raises(ValueError, match=message):
        model.fit(X, Y, validation_data=(each for each in [(X, y)]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_shape": (8, 12, 3)}, r"\(frames, height, width, channels\)"),
        ({"input_shape": (3, 9, 12, 3)}, "multiples of 2, from 4 up"),
        ({"filters": (2, 2, 2)}, "as many as `decoder_filters`"),
        ({"decoder_filters": ()}, "one or more"),
        ({"vocabulary": "red ball"}, "a list of words"),
        ({"vocabulary": ["red", "red"]}, "all different"),
        ({"vocabulary": ["red", "Blue"]}, "in lower case.*'Blue'"),
        ({"word_vectors": np.ones((4, 3))}, r"shape \(6, dim\)"),
        ({"word_vectors": {"zebra": [1]}}, "0 such words"),
        ({"vocabulary": 6, "word_vectors": {"red": [1]}}, "more than a count"),
        ({"fusion": "concatenation", "routing": "em"}, "`routing` must be None"),
        ({"backbone": keras.layers.Dense(2)}, "a `keras.Model`"),
        ({"backbone": keras.Sequential([keras.layers.Dense(2)])}, "must be 4x6"),
        (
            {"backbone": keras.Sequential([keras.Input((8, 12, 3)), keras.layers.Dense(2)])},
            "TimeDistributed",
        ),
    ],
)
def test_wrong_settings(options, message):
    with pytest.raises(ValueError, match=message):
        segmenter(**options)


@only_on("tensorflow")
def test_a_text_vectorization_must_be_adapted():
    with pytest.raises(ValueError, match="call `adapt"):
        kc.models.VisualTextualSegmenter(
            (4, 72, 72, 3), 2, vocabulary=keras.layers.TextVectorization()
        )
