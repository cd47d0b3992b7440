"""Keeping each epoch's state, so that a killed run loses at most one epoch."""

import contextlib
import io
import json
import os
import shutil
import time
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_capsules._common.backend import to_numpy
from keras_capsules._common.files import local_path, remove_temporary_files, replacing
from keras_capsules._common.types import Array
from keras_capsules.callbacks._margin_schedule import spread_losses
from keras_capsules.distribute._workers import (
    from_all_workers,
    from_one_worker,
    strategy_of,
    worker_names,
    worker_number,
)

_FILE = "state.npz"
_FORMAT = 1


class Backup(keras.callbacks.Callback):
    """Saves the weights, the optimizer, the random state and the history after every epoch.

    A kill at any moment leaves a whole backup, which `keras.callbacks.BackupAndRestore` does
    not promise. Each worker writes to a folder of its own, and all resume from the newest
    backup that any of them has. Put it last among the callbacks, and call `delete` once the
    results are safe.

    Args:
        folder: Where the workers' folders go. It need not be shared among them.

    Attributes:
        history: Like Keras's, but with the epochs before the interruption too.
        seconds: The time that those epochs took.

    Example:
        >>> model = kc.models.compact_capsnet((8, 8, 1), 10)
        >>> model.compile("adam")
        >>> backup = kc.distribute.Backup("backup")
        >>> x, y, done = np.ones((4, 8, 8, 1)), np.arange(4), backup.restore(model)
        >>> _ = model.fit(x, y, initial_epoch=done, epochs=2, callbacks=[backup], verbose=0)
        >>> backup.restore(model)
        2
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        super().__init__()
        self.folder = local_path("`folder`", folder)
        self.history: dict[str, list[Any]] = {}
        self.seconds = 0.0
        self._epochs: int | None = None
        self._torch_seed: int | None = None

    def restore(self, model: keras.Model) -> int:
        """Loads the backup, if there is one, and returns the `initial_epoch` for `fit`."""
        if not model.built or getattr(model, "optimizer", None) is None:
            raise ValueError("`restore` needs a built and compiled model. Call `compile` first.")
        self.set_model(model)
        strategy = strategy_of(model)
        if not model.optimizer.built:
            with strategy.scope():
                model.optimizer.build(model.trainable_variables)
        remove_temporary_files(self._path().parent)
        content = self._path().read_bytes() if self._path().exists() else b""
        epochs = from_all_workers(strategy, self._read(content)[0]["epochs"] if content else 0)
        if len(set(epochs)) > 1:
            content = from_one_worker(strategy, content, epochs.index(max(epochs)))
        self.history, self.seconds = {}, 0.0
        if content:
            state, arrays = self._read(content)
            for variable, values in zip(self._variables(), arrays, strict=True):
                # The backends differ in the integer type of a random state.
                variable.assign(values.astype(_values(variable).dtype))
            self.history, self.seconds = state["history"], state["seconds"]
            self._torch_seed = state.get("torch_seed")
        self._epochs = max(epochs)
        return self._epochs

    def delete(self) -> None:
        """Removes this worker's backup, and `folder` too if that leaves it empty."""
        shutil.rmtree(self._path().parent, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.folder.rmdir()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._epochs is None or epoch < self._epochs:
            raise ValueError(
                f"Starting at epoch {epoch} could overwrite a later backup. Pass "
                "`initial_epoch=backup.restore(model)` to `fit`."
            )
        self._start = time.perf_counter()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # On torch, Keras's dropout draws from torch's own generators, so each epoch seeds them.
        # That must wait until here, since a new `fit` draws from them to start its loader.
        if self._torch_seed is not None and keras.backend.backend() == "torch":
            import torch

            torch.manual_seed(self._torch_seed)
        self._torch_seed = None

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        for name, value in (logs or {}).items():
            self.history.setdefault(name, []).append(np.asarray(to_numpy(value)).tolist())
        self._epochs = epoch + 1
        self.seconds += time.perf_counter() - self._start
        state = {
            "format": _FORMAT,
            "epochs": self._epochs,
            "seconds": self.seconds,
            "history": self.history,
        }
        if keras.backend.backend() == "torch":
            import torch

            state["torch_seed"] = self._torch_seed = int(torch.randint(2**31, ()))
        with replacing(self._path()) as temporary:
            np.savez(temporary, *map(_values, self._variables()), state=json.dumps(state))

    def _path(self) -> Path:
        strategy = strategy_of(self.model)
        return self.folder / worker_names(strategy)[worker_number(strategy)] / _FILE

    def _variables(self) -> list[keras.Variable]:
        margins = [each.margin for each in spread_losses(self.model)]
        return [*self.model.variables, *self.model.optimizer.variables, *margins]

    def _read(self, content: bytes) -> tuple[dict[str, Any], list[Array]]:
        fix = f"Delete '{self._path().parent}' to do without it."
        try:
            arrays = dict(np.load(io.BytesIO(content)))
            state = json.loads(arrays.pop("state").item())
        except (EOFError, KeyError, OSError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise ValueError(f"The backup '{self._path()}' is damaged ({error}). {fix}") from error
        if state["format"] > _FORMAT:
            raise ValueError(
                f"The backup '{self._path()}' is in format {state['format']}, and this release "
                f"reads up to {_FORMAT}. Upgrade keras-capsules."
            )
        if [x.shape for x in arrays.values()] != [tuple(x.shape) for x in self._variables()]:
            raise ValueError(f"The backup '{self._path()}' is of another model or optimizer. {fix}")
        return state, list(arrays.values())


def _values(variable: keras.Variable) -> Array:
    values = np.asarray(keras.ops.convert_to_numpy(variable))
    # NumPy's files cannot hold bfloat16.
    return values.astype("float32") if variable.dtype == "bfloat16" else values
