"""The names of a model's inputs."""

import warnings
from collections.abc import Mapping
from typing import Any

import keras


def given_name(tensor: keras.KerasTensor) -> str | None:
    """Returns the name that the user gave an input, or None if Keras generated it."""
    return None if tensor.name.startswith(("keras_tensor", "input_layer")) else str(tensor.name)


def only_input(x: Any, model: keras.Model) -> Any:
    """Takes a model's only input out of a dict, by its name. Anything but a dict is left alone."""
    if not isinstance(x, Mapping):
        return x
    declared = getattr(model, "inputs", None)
    if declared and declared[0].name in x:
        return x[declared[0].name]
    name = given_name(declared[0]) if declared else None
    if len(x) != 1:
        fix = "Rename its key" if name else "Name it with `keras.Input(name=...)`"
        raise ValueError(
            f"A dict of inputs must have the model's one input under its name, {name!r}. "
            f"Received: the keys {list(x)}. {fix}, or pass that array alone."
        )
    ((key, only),) = x.items()
    if name:
        message = f"The model's input is called {name!r}, and gets the dict's only entry, {key!r}."
        warnings.warn(message, stacklevel=1)
    return only
