"""Freezes whatever is new: python -m tests.frozen.record

It replaces no file, and refuses a break. Run it on the oldest Keras that the package admits,
whose files every later one reads.
"""

import shutil
import sys
import tempfile
from importlib.metadata import requires
from pathlib import Path
from unittest import mock

import keras
import numpy as np

import keras_capsules as kc
from tests.cli.commands import train
from tests.frozen import api
from tests.frozen import outputs as command_outputs
from tests.frozen.saved import DESCRIPTION, FILES, ROWS, TRAIN, outputs, tiny_command, trained_once


def record_api():
    now = api.current()
    if found := api.breaks(api.recorded(), now):
        sys.exit("\n".join(found))
    lines = api.SNAPSHOT.read_text("utf-8").splitlines()
    lines = dict.fromkeys([*lines, *(f"{name}{now[name]}" for name in now)])
    # The sort is stable, so a name's newest signature stays last.
    in_order = sorted(lines, key=lambda line: line.partition("(")[0])
    api.SNAPSHOT.write_text("".join(f"{line}\n" for line in in_order), "utf-8")


def record_output_keys():
    with tempfile.TemporaryDirectory() as folder:
        now = command_outputs.current(Path(folder))
    if gone := [each for each in command_outputs.recorded() if each not in now]:
        sys.exit(f"Released keys are gone: {gone}")
    command_outputs.SNAPSHOT.write_text("".join(f"{line}\n" for line in now), "utf-8")


def record_model(name, path):
    keras.utils.set_random_seed(0)
    model, x = trained_once(name), ROWS[name].sample(2)
    arrays = {"x": keras.tree.flatten(x), "y": outputs(model, x)}
    named = {f"{key}{at}": each for key in arrays for at, each in enumerate(arrays[key])}
    np.savez(path.with_suffix(".npz"), **named)
    model.save(path)


def record_runs(path):
    """Keeps one run as it stood after its first epoch, and as it ended."""
    save = kc.distribute.Backup.on_epoch_end
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")

        def save_and_copy(backup, epoch, logs):
            save(backup, epoch, logs)
            if epoch == 0:
                shutil.copytree(run, path / "unfinished", ignore=shutil.ignore_patterns("lock"))

        with tiny_command(), mock.patch.object(kc.distribute.Backup, "on_epoch_end", save_and_copy):
            assert train(*TRAIN, "--out", run) == 0
        shutil.copytree(run, path / "finished", ignore=shutil.ignore_patterns("*.html"))


def check_keras_is_the_oldest():
    (oldest,) = (each[7:] for each in requires("keras-capsules") if each.startswith("keras>="))
    if not keras.version().startswith(f"{oldest}."):
        sys.exit(f"New files must be saved by Keras {oldest}. This is {keras.version()}.")


if __name__ == "__main__":
    record_api()
    FILES.mkdir(exist_ok=True)
    for name in ROWS:
        if not (path := FILES / f"{name}.keras").exists():
            check_keras_is_the_oldest()
            record_model(name, path)
    if not (path := FILES / "Scorer.tflite").exists():
        kc.export.to_tflite(keras.saving.load_model(FILES / "Scorer.keras"), path, **DESCRIPTION)
    if not (path := FILES / "run-format-1").exists():
        check_keras_is_the_oldest()
        record_runs(path)
    record_output_keys()
