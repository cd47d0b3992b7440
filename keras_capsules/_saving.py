"""Registration of the classes that a `.keras` file may name."""

from typing import TypeVar

import keras

_Class = TypeVar("_Class", bound=type)


def saveable(cls: _Class) -> _Class:
    """Lets Keras load `cls` by name once this package is imported."""
    keras.saving.register_keras_serializable("keras_capsules")(cls)
    return cls
