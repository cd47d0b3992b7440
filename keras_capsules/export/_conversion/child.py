"""Converts in a child process, for a model that runs on JAX or torch.

A process has one Keras backend, and the converter needs TensorFlow's. Keras's own route from JAX
gives other ops, of which some have no integer form.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import keras

from keras_capsules._common.files import WriteError, naming_failed_write
from keras_capsules._common.saving import users_objects
from keras_capsules.export._conversion.convert import MORE_TEMPORARY_ROOM, Conversion, convert
from keras_capsules.export._report import ExportError

_MODEL, _REQUEST, _RESULT, _ERROR = "model.keras", "request.pickle", "model.tflite", "error.txt"
_COMMAND = f"import sys, {__name__} as child; child.serve(sys.argv[1])"
# The parent holds the accelerator, which two processes cannot share.
_ENVIRONMENT = {
    "KERAS_BACKEND": "tensorflow",
    "KERAS_NNX_ENABLED": "false",
    "CUDA_VISIBLE_DEVICES": "-1",
    "JAX_PLATFORMS": "cpu",
    "TPU_LOAD_LIBRARY": "0",
}
_FIX = (
    "To be exported from {backend}, a model must save as a `.keras` file and load on TensorFlow: "
    "write your own layers with `keras.ops` alone, and give them a `get_config`."
)


def convert_in_child(model: keras.Model, conversion: Conversion) -> bytes:
    """Returns what `convert` would on TensorFlow."""
    import cloudpickle

    fix = _FIX.format(backend=keras.backend.backend())
    with (
        naming_failed_write(tempfile.gettempdir(), MORE_TEMPORARY_ROOM),
        tempfile.TemporaryDirectory() as name,
    ):
        folder = Path(name)
        try:
            with users_objects(model) as objects:
                model.save(folder / _MODEL)
                # Unlike pickle, cloudpickle can send classes that a script defines.
                (folder / _REQUEST).write_bytes(cloudpickle.dumps((conversion, objects)))
        except (NotImplementedError, TypeError, pickle.PicklingError) as error:
            raise ExportError(f"The model could not be saved ({_summary(error)}). {fix}") from error
        child = subprocess.run(
            [sys.executable, "-c", _COMMAND, name],
            env={**os.environ, **_ENVIRONMENT, "PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if child.returncode == 0:
            return (folder / _RESULT).read_bytes()
        if (folder / _ERROR).exists():
            raise ExportError((folder / _ERROR).read_text("utf-8").replace(_FIX, fix))
    raise ExportError(
        f"The process that runs TensorFlow's converter ended with status {child.returncode}. Check "
        f"that TensorFlow imports here, and that there is memory left.\n{child.stderr[-1000:]}"
    )


def serve(name: str) -> None:
    """Runs in the child. The folder is private, and holds only what the parent is running."""
    folder = Path(name)
    try:
        conversion, objects = pickle.loads((folder / _REQUEST).read_bytes())
        model = keras.saving.load_model(folder / _MODEL, objects, compile=False, safe_mode=False)
        (folder / _RESULT).write_bytes(convert(model, conversion))
    except Exception as error:  # A user's layer may raise anything.
        message = str(error)
        if not isinstance(error, ExportError | WriteError):
            message = f"The model does not run on TensorFlow ({_summary(error)}). {_FIX}"
        (folder / _ERROR).write_text(message, "utf-8")
        sys.exit(1)


def _summary(error: Exception) -> str:
    return " ".join(str(error).split())[:600]
