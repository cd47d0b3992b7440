"""`.keras` files, and the classes that they may name."""

import contextlib
import inspect
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import keras

from keras_capsules._common.types import Config

_Class = TypeVar("_Class", bound=type)


def saveable(cls: _Class) -> _Class:
    """Lets Keras load `cls` by name once this package is imported."""
    keras.saving.register_keras_serializable("keras_capsules")(cls)
    return cls


def load_model(path: Path) -> keras.Model:
    try:
        if not zipfile.is_zipfile(path):
            raise ValueError("it is no zip archive")
        return keras.saving.load_model(path, compile=False)
    except Exception as error:  # Keras passes on whatever zipfile, json and h5py raise.
        reason = str(error).strip().partition("\n")[0][:300]
        raise ValueError(
            f"'{path}' is not a complete .keras file that loads here ({reason}). Save it again "
            "with `model.save`. If it has layers of your own, use it from Python."
        ) from error


def constructor_config(owner: object, **overrides: Any) -> Config:
    """Returns a config with the attribute for each argument of the library's constructors.

    So no argument can be forgotten. `overrides` gives those that no attribute holds. Constructors
    of Keras and of a user's subclass are left to their own `get_config`.
    """
    names = [
        name
        for cls in type(owner).__mro__
        if cls.__module__.startswith("keras_capsules.") and "__init__" in vars(cls)
        for name, parameter in list(inspect.signature(vars(cls)["__init__"]).parameters.items())[1:]
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    ]
    own = {name: _serialized(name, getattr(owner, name)) for name in names if name not in overrides}
    return own | overrides


def _serialized(name: str, value: Any) -> Any:
    if not (callable(value) or hasattr(value, "get_config")):
        return value
    is_activation = name.endswith("activation")
    return (keras.activations.serialize if is_activation else keras.saving.serialize_keras_object)(
        value
    )


@contextlib.contextmanager
def users_objects(model: keras.Model) -> Iterator[dict[str, Any]]:
    """Yields the user's own classes and functions in a model, as `custom_objects` for loading it.

    Inside the block each lambda has a name. Keras would otherwise save its code without its
    globals.
    """
    found = _users_classes_and_functions(model)
    lambdas = [each for each in found if each.__name__ == "<lambda>"]
    try:
        for number, each in enumerate(lambdas):
            each.__name__ = f"lambda_{number}"
        yield {keras.saving.get_registered_name(each): each for each in found}
    finally:
        for each in lambdas:
            each.__name__ = "<lambda>"


def _users_classes_and_functions(model: keras.Model) -> list[Any]:
    found: list[Any] = []
    seen, pending = set(), [model]
    while pending:
        if id(each := pending.pop()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, list | tuple | Mapping):
            pending.extend(each.values() if isinstance(each, Mapping) else each)
        elif inspect.isfunction(each):
            found.append(each)
        elif hasattr(type(each), "get_config"):
            found.append(type(each))
            pending.extend(getattr(each, "__dict__", {}).values())
    libraries = ("keras.", "keras_capsules.", "tensorflow.")
    return [each for each in found if not str(each.__module__).startswith(libraries)]
