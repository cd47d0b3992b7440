"""The command when the disk, the memory, the user or a native library stops it."""

import errno
import signal

import keras
import numpy as np
import pytest

import keras_capsules as kc
from keras_capsules import cli
from keras_capsules._common import memory
from keras_capsules._common.files import replacing
from tests.cli.commands import train
from tests.support import needs_tensorflow, run_python

resource = pytest.importorskip("resource")

# The launcher's real `main`, around a command that needs no Keras.
AROUND = """
import ctypes, os, resource, signal, sys, time, types, _keras_capsules_launcher
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.signal(signal.SIGINT, signal.default_int_handler)
def run(arguments):
    os.write(2, b"native chatter\\n")
{}
sys.modules["keras_capsules.cli"] = types.SimpleNamespace(run=run)
sys.modules["keras_capsules"] = types.SimpleNamespace()
sys.exit(_keras_capsules_launcher.main())
"""
SWALLOWS_CTRL_C = """
    try:
        for _ in range(3):
            try:
                signal.raise_signal(signal.SIGINT)
            except:
                pass
        time.sleep({})
        print("went on")
    finally:
        time.sleep(0.5)
        print("cleaned up")
    return 0
"""
INTERRUPTED_EXPORT = """
import signal, sys, keras, _keras_capsules_launcher
signal.signal(signal.SIGINT, signal.default_int_handler)
call = keras.layers.Dense.call
def swallowing(self, inputs):
    try:
        signal.raise_signal(signal.SIGINT)
    except:
        pass
    return call(self, inputs)
keras.layers.Dense.call = swallowing
sys.exit(_keras_capsules_launcher.main())
"""


def launched(body, status):
    return run_python("-c", AROUND.format(body), "train", status=status)


@pytest.mark.release
def test_a_package_whose_name_ends_like_ours_keeps_its_arguments(tmp_path):
    (package := tmp_path / "demo_keras_capsules").mkdir()
    (package / "__init__.py").write_text("import keras_capsules")
    (package / "__main__.py").write_text("import sys; print(sys.argv[1:])")
    assert run_python("-m", package.name, "--own", cwd=tmp_path).stdout == "['--own']\n"


@pytest.mark.parametrize(
    ("body", "number"),
    [
        ("    os.abort()", signal.SIGABRT),
        ("    ctypes.string_at(0)", signal.SIGSEGV),
        ("    signal.raise_signal(signal.SIGKILL)", signal.SIGKILL),
    ],
)
def test_a_crash_shows_what_native_code_wrote(body, number):
    printed = launched(body, -number).stderr
    assert "crashed or was killed" in printed
    assert printed.endswith("native chatter\n")


@pytest.mark.parametrize("status", [0, 1])
def test_an_orderly_end_hides_it(status):
    assert launched(f"    return {status}", status).stderr == ""


@pytest.mark.parametrize("seconds", [0, 60])
def test_ctrl_c_outlasts_a_bare_except_and_spares_the_clean_up(seconds):
    process = launched(SWALLOWS_CTRL_C.format(seconds), 130)
    assert process.stderr == "\nkeras-capsules: interrupted\n"
    assert seconds == 0 or process.stdout == "cleaned up\n"


@needs_tensorflow
@pytest.mark.release
def test_ctrl_c_during_export_leaves_no_file(tmp_path):
    keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)]).save(tmp_path / "m.keras")
    run_python("-c", INTERRUPTED_EXPORT, "export", "m.keras", cwd=tmp_path, status=130)
    assert [each.name for each in tmp_path.iterdir()] == ["m.keras"]


def test_lack_of_memory_while_importing():
    printed = launched("    raise ImportError('x.so: failed to map segment')", 1).stderr
    assert (printed.count("\n"), "Ran out of memory" in printed) == (1, True)


@pytest.mark.release
@pytest.mark.parametrize("allocate", [np.zeros, keras.ops.ones])
def test_lack_of_memory_is_one_line(allocate, monkeypatch, capsys):
    monkeypatch.setitem(cli._COMMANDS, "train", lambda _: np.asarray(allocate((2**25, 2**25))))
    assert train() == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("keras-capsules: error: Ran out of")


@pytest.mark.parametrize("kind", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_the_limits_of_ulimit_count(kind, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda x: (10**9 if x == kind else -1, -1))
    assert memory.memory_shortage(2e9) == "at least 2.0 GB of memory, and the limit here is 1.0 GB"


@pytest.fixture
def one_epoch(monkeypatch):
    def fit(model, *data, callbacks, **options):
        callbacks[-1].on_epoch_begin(0)
        callbacks[-1].on_epoch_end(0, {"loss": 1})
        raise ValueError("stopped")

    monkeypatch.setattr(kc.models.CapsuleClassifier, "fit", fit)


def test_a_failed_write_names_the_path_and_how_to_resume(folder, one_epoch, monkeypatch, capsys):
    def full_disk(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez", full_disk)
    assert train("--data", folder, "--out", "out") == 1
    message = capsys.readouterr().err
    assert "Cannot write to 'out/backup/" in message
    assert "state.npz': No space left on device" in message
    assert "repeat this command" in message
    with pytest.raises(OSError, match="Cannot write to 'a'") as caught, replacing("a"):
        full_disk()
    assert caught.value.errno == errno.ENOSPC


def test_resuming_after_the_data_changed(folder, one_epoch, rng, capsys):
    x, y = rng.random((21, 8, 8)), np.arange(21) % 2
    np.savez("d.npz", x=x[:20], y=y[:20])
    train("--data", "d.npz")
    train("--data", "d.npz", "--out", "runs/1", "--seed", 1)
    assert "an unfinished run with seed 0, not 1. Repeat" in capsys.readouterr().err
    np.savez("d.npz", x=x, y=y)
    train("--data", "d.npz", "--out", "runs/1")
    assert "the data changed since it began" in capsys.readouterr().err
    train("--data", "d.npz")
    assert "Not resuming 'runs/1', which has other training data" in capsys.readouterr().out


def test_messages_name_flags_and_leave_the_users_text_alone(tmp_path, capsys):
    assert train("--data", tmp_path / "`batch_size` quantization=") == 1
    message = capsys.readouterr().err
    assert "--data must be" in message
    assert "`batch_size` quantization=" in message
    with pytest.raises(ValueError, match="`name_or_path` must be"):
        kc.datasets.load(tmp_path / "missing")
