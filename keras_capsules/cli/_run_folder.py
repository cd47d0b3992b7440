"""The folder that a training run writes to."""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

KERAS_FILE = "model.keras"
TFLITE_FILE = "model.tflite"
RESULTS_FILE = "results.json"


@contextmanager
def run_folder(out: Path | None, *, overwrite: bool) -> Iterator[Path]:
    """Gives a folder to write to. One that was made for it goes again if left empty."""
    is_new = out is None or not out.expanduser().exists()
    folder = _claim(out, overwrite=overwrite)
    try:
        yield folder
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _claim(out: Path | None, *, overwrite: bool) -> Path:
    """Makes the folder, and fails now rather than after training if it will not do."""
    try:
        folder = _new_numbered_folder() if out is None else out.expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(
            f"--out must be a folder that you can write to. Received: '{out or 'runs'}' "
            f"({error.strerror})."
        ) from error
    earlier = [name for name in (KERAS_FILE, TFLITE_FILE, RESULTS_FILE) if (folder / name).exists()]
    if earlier and not overwrite:
        raise FileExistsError(
            f"'{folder}' already holds {', '.join(earlier)}. Choose another --out, or "
            "pass --overwrite."
        )
    return folder


def _new_numbered_folder() -> Path:
    runs = Path("runs")
    runs.mkdir(exist_ok=True)
    numbers = itertools.count(1)
    while True:
        folder = runs / str(next(numbers))
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder
