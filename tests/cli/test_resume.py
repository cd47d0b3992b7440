"""`keras-capsules train`, killed and started again."""

import json
import signal

import keras
import pytest

from tests.cli.commands import train
from tests.distribute.cluster import workers
from tests.support import BACKEND, assert_close, only_on, run_python

FILES = {"model.keras", "model.tflite", "results.json", "report.html"}

KILLED_WHILE_SAVING = """
import os, signal, keras, _keras_capsules_launcher
save = keras.Model.save
def write_half(model, path):
    if "backup" in path.parts:
        return save(model, path)
    open(path, "wb", buffering=0).write(b"PK")
    os.kill(os.getpid(), signal.SIGKILL)
keras.Model.save = write_half
_keras_capsules_launcher.main()
"""


def names(folder):
    return {each.name for each in folder.iterdir()}


def weights(run):
    return keras.saving.load_model(run / "model.keras").get_weights()


@pytest.mark.release
def test_a_killed_run_ends_as_an_unbroken_one(folder, capsys):
    arguments, run = ["--data", folder, "--epochs", 30, "--augment"], folder.parent / "runs/1"
    with workers(["-m", "keras_capsules", "train", *arguments], folder.parent) as (worker,):
        worker.wait_until(lambda: "Epoch 3/30" in worker.log.read_text())
        worker.process.kill()
    assert names(run) == {"backup"}

    assert train(*arguments) == 0
    output = capsys.readouterr().out
    assert "Resuming after epoch" in output
    assert "Epoch 2/30" not in output
    assert names(run) == FILES
    assert train(*arguments) == 0
    assert_close(weights(run), weights(run.with_name("2")), atol=1e-3)
    histories = [json.loads(x.read_text())["history"] for x in run.parent.glob("*/results.json")]
    assert_close(*histories, atol=1e-3)


@pytest.mark.release
def test_a_kill_during_the_save_keeps_the_earlier_model(folder, capsys):
    arguments, run = ["--data", folder, "--epochs", 8, "--out", "out"], folder.parent / "out"
    assert train(*arguments) == 0
    earlier = (run / "model.keras").read_bytes()
    arguments += ["--seed", 1, "--overwrite"]
    run_python("-c", KILLED_WHILE_SAVING, "train", *arguments, status=-signal.SIGKILL)
    assert (run / "model.keras").read_bytes() == earlier

    assert train(*arguments) == 0
    assert "Resuming after epoch 8 of 8" in capsys.readouterr().out
    assert names(run) == FILES
    assert json.loads((run / "results.json").read_text())["seed"] == 1


@only_on("tensorflow", "jax")
@pytest.mark.release
@pytest.mark.parametrize(("victim", "shares_a_disk"), [(1, True), (0, False)])
def test_one_of_two_workers_is_killed(folder, victim, shares_a_disk):
    command = ["-m", "keras_capsules", "train", "--data", folder, "--epochs", 30]
    homes = [folder.parent / "chief", folder.parent / ("chief" if shares_a_disk else "other")]
    with workers(command, *homes) as both:
        both[victim].wait_until(lambda: "Epoch 4/30" in both[victim].log.read_text())
        both[victim].process.kill()
        status = -signal.SIGABRT if BACKEND == "jax" else 1
        output = both[1 - victim].output(status=status)
        assert "Lost contact with another worker" in output
        assert "memory runs out" not in output
    backups = sorted(folder.parent.glob("*/runs/1/backup/*/*/state.npz"))
    assert [each.parent.name for each in backups] == ["worker-0", "worker-1"]
    if not shares_a_disk:
        # The chief then has to get it from the other.
        backups[0].unlink()

    with workers(command, *homes) as both:
        assert all("Resuming after epoch" in each.output() for each in both)
    files = [each for home in set(homes) for each in home.rglob("*") if each.is_file()]
    assert sorted(files) == sorted(homes[0] / "runs/1" / name for name in FILES)
    results = json.loads((homes[0] / "runs/1/results.json").read_text())
    assert (results["replicas"], results["tflite_accuracy"]) == (2, 1)
    assert len(results["history"]["loss"]) == 30
