"""The ways in which the command can end early: Ctrl-C, lack of memory, and a native crash.

Like the launcher, it must work before Keras is imported, or when that import fails.
"""

import atexit
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator

# The words of TensorFlow, XLA, torch, C++ and the dynamic loader, which share no exception class.
_OUT_OF_MEMORY = re.compile(
    r"OOM when allocating|out of memory|(failed to|can't|cannot|unable to) allocate|bad_alloc"
    r"|failed to map segment|can't start new thread",
    re.IGNORECASE,
)
_LESS_MEMORY = "Use smaller batches or images, or raise the limit if `ulimit -a` shows one."

LOST_WORKER = (
    "Lost contact with another worker. Run the same command again on all of them, and they will go "
    "on from the last whole epoch."
)
_SECONDS_BETWEEN_INTERRUPTS = 0.1
_BYTES_SHOWN = 2000


def memory_message(error: BaseException) -> str | None:
    """Returns what to tell the user, if lack of memory lies behind `error`."""
    for each in _chain(error):
        if isinstance(each, MemoryError) or _OUT_OF_MEMORY.search(str(each)):
            return f"Ran out of memory. {_LESS_MEMORY} --verbose shows where."
    return None


@contextlib.contextmanager
def stopping_at_ctrl_c() -> Iterator[None]:
    """Repeats a KeyboardInterrupt until it leaves the block, since Keras has bare `except`s."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    repeater = threading.Thread(target=_repeat_interrupt, daemon=True)

    def interrupt(*_: object) -> None:
        if not repeater.is_alive():
            repeater.start()
        # Do not raise again while an earlier KeyboardInterrupt is unwinding and removing unfinished
        # files.
        if not any(isinstance(each, KeyboardInterrupt) for each in _chain(sys.exception())):
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        was_interrupted = repeater.is_alive()
        signal.signal(
            signal.SIGINT, signal.SIG_IGN if was_interrupted else signal.default_int_handler
        )
        if was_interrupted:
            raise KeyboardInterrupt


def hold_back_native_output() -> None:
    """Shows what native code writes to standard error only if the process dies.

    Some of TensorFlow's and LiteRT's messages obey no setting. A crash runs no Python, so a small
    second process keeps watch. Python's own `sys.stderr` still reaches the terminal.
    """
    sys.stderr.flush()
    sys.stderr = os.fdopen(
        os.dup(2), "w", buffering=1, encoding=sys.stderr.encoding, errors="backslashreplace"
    )
    with tempfile.TemporaryFile() as log:
        watcher = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=sys.stderr,
            # In the command's own session, Ctrl-C would end the watcher too.
            start_new_session=True,
        )
        os.dup2(log.fileno(), 2)
    atexit.register(watcher.communicate, b"ended normally")


def _watch() -> None:
    """Runs in the watcher process.

    Standard input closes when the command ends; standard output is the log.
    """
    if sys.stdin.buffer.read():
        return
    os.lseek(1, max(0, os.fstat(1).st_size - _BYTES_SHOWN), os.SEEK_SET)
    last_words = os.read(1, _BYTES_SHOWN).decode(errors="replace").strip()
    # JAX aborts every process of a cluster that has lost one.
    if "CoordinationService" in last_words:
        print(f"keras-capsules: error: {LOST_WORKER}", file=sys.stderr)
        return
    print(
        "keras-capsules: error: The process crashed or was killed, as happens when memory runs "
        f"out. {_LESS_MEMORY} Repeat a `train` command to go on from its last whole epoch.",
        *(["The last that its native libraries wrote:", last_words] if last_words else []),
        sep="\n",
        file=sys.stderr,
    )


def _repeat_interrupt() -> None:
    while True:
        time.sleep(_SECONDS_BETWEEN_INTERRUPTS)
        if sys.platform == "win32":
            signal.raise_signal(signal.SIGINT)
        else:
            # Only a signal to the main thread itself wakes it from a wait.
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


if __name__ == "__main__":
    _watch()
