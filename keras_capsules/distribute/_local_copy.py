"""Taking a model out of its strategy."""

import tempfile
from pathlib import Path
from typing import TypeVar

import keras

from keras_capsules._common.backend import is_on_tensorflow, tensorflow
from keras_capsules._common.saving import users_objects
from keras_capsules.distribute._workers import num_replicas, strategy_of

_Model = TypeVar("_Model", bound=keras.Model)


def local_copy(model: _Model) -> _Model:
    """Returns a trained model as one that runs on this process's first device alone.

    Call it on every worker, outside the strategy's scope. A model that is not distributed
    comes back as it is.
    """
    if _is_in_scope():
        raise RuntimeError(
            "`local_copy` must be called outside `strategy.scope()`. If you called "
            "`keras.distribution.set_distribution`, call it again with None."
        )
    if not _is_distributed(model):
        return model
    with tempfile.TemporaryDirectory() as folder, users_objects(model) as objects:
        path = Path(folder, "model.keras")
        model.save(path)
        # Safe mode can be off, since the file holds only code that this process is already running.
        copy: _Model = keras.saving.load_model(path, objects, safe_mode=False)
    return copy


def _is_in_scope() -> bool:
    if is_on_tensorflow():
        return bool(tensorflow("A strategy").distribute.has_strategy())
    return keras.distribution.distribution() is not None


def _is_distributed(model: keras.Model) -> bool:
    if is_on_tensorflow():
        return model.distribute_strategy is not tensorflow("A strategy").distribute.get_strategy()
    return num_replicas(strategy_of(model)) > 1
