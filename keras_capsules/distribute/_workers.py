"""Finding the chief worker, and passing values between workers."""

import atexit
import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import keras
import numpy as np

from keras_capsules._common.arguments import invalid
from keras_capsules._common.backend import is_on_tensorflow, tensorflow
from keras_capsules._common.data_parallel import num_devices, num_processes
from keras_capsules._common.files import local_path
from keras_capsules._common.types import Array, Strategy
from keras_capsules.distribute._jax import (
    DataParallel,
    OneDevice,
    process_index,
    sum_over_processes,
)


def is_chief(strategy: Strategy) -> bool:
    """Whether this process should write the results. Exactly one of a cluster should."""
    return worker_number(strategy) == 0


def output_folder(strategy: Strategy, path: str | os.PathLike[str]) -> Path:
    """Makes and returns `path` on the chief. The other workers get a folder that goes with them.

    So every worker can run the same lines, which they must: reading a distributed variable
    may wait for all of them.
    """
    folder = local_path("`path`", path)
    if is_chief(strategy):
        folder.mkdir(parents=True, exist_ok=True)
        return folder
    folder = Path(tempfile.mkdtemp(prefix="keras-capsules-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def data_parallel(strategy: Strategy) -> keras.distribution.DataParallel | None:
    """Returns `strategy` if it spreads batches over JAX's devices."""
    is_on_jax = keras.backend.backend() == "jax"
    return strategy if is_on_jax and isinstance(strategy, keras.distribution.DataParallel) else None


def num_replicas(strategy: Strategy) -> int:
    if data_parallel(strategy):
        return num_devices(strategy)
    if not hasattr(strategy, "num_replicas_in_sync"):
        raise invalid("strategy", "what `get_strategy` gives", type(strategy))
    return int(strategy.num_replicas_in_sync)


def strategy_of(model: keras.Model) -> Strategy:
    """Returns the strategy that a built model was made in."""
    if is_on_tensorflow():
        return model.distribute_strategy
    if keras.backend.backend() == "jax" and model.weights:
        devices = sorted(model.weights[0].value.devices(), key=lambda each: each.id)
        if len(devices) > 1:
            return keras.distribution.distribution() or DataParallel(devices)
    return OneDevice()


def worker_names(strategy: Strategy) -> list[str]:
    """Returns all of them, the chief's first."""
    if not is_on_tensorflow():
        count = num_processes(strategy) if data_parallel(strategy) else 1
        return [f"worker-{index}" for index in range(count)]
    tf = tensorflow("A strategy")
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return ["worker-0"]
    jobs = strategy.cluster_resolver.cluster_spec().as_dict()
    names = [f"{job}-{index}" for job in sorted(jobs) for index in range(len(jobs[job]))]
    return names or ["worker-0"]


def worker_number(strategy: Strategy) -> int:
    if len(names := worker_names(strategy)) == 1:
        return 0
    if not is_on_tensorflow():
        return process_index()
    resolver = strategy.cluster_resolver
    return names.index(f"{resolver.task_type}-{resolver.task_id}")


def by_chief(strategy: Strategy, task: Callable[[], str | None]) -> str:
    """Runs `task` on the chief while the others wait. All get its answer, or its error."""
    answer = ""
    if is_chief(strategy):
        try:
            answer = task() or ""
        except (OSError, ValueError) as error:
            from_one_worker(strategy, json.dumps({"error": str(error)}).encode())
            raise
    told = json.loads(from_one_worker(strategy, json.dumps({"answer": answer}).encode()))
    if "error" in told:
        raise OSError(f"The chief stopped: {told['error']}")
    return str(told["answer"])


@contextlib.contextmanager
def naming_lost_workers(strategy: Strategy) -> Iterator[None]:
    """Turns the backend's pages about a broken connection into a sentence."""
    try:
        yield
    except Exception as error:
        if len(worker_names(strategy)) == 1 or not _is_lost_connection(error):
            raise
        from _keras_capsules_exits import LOST_WORKER

        raise ConnectionError(LOST_WORKER) from error


def from_all_workers(strategy: Strategy, number: int) -> list[int]:
    """Returns the number that each worker passed. It waits until all have."""
    numbers = np.zeros(len(worker_names(strategy)), "int64")
    numbers[worker_number(strategy)] = number
    return [int(each) for each in _sum_over_workers(strategy, numbers)]


def from_one_worker(strategy: Strategy, content: bytes, source: int = 0) -> bytes:
    """Returns the content that the worker numbered `source` passed. All must call it."""
    size = from_all_workers(strategy, len(content))[source]
    if worker_number(strategy) != source:
        content = b""
    words = np.frombuffer(content.ljust(size + 8 - size % 8, b"\0"), "int64")
    return _sum_over_workers(strategy, words).tobytes()[:size]


def _is_lost_connection(error: Exception) -> bool:
    if not is_on_tensorflow():
        # JAX has no error class for a lost worker, but the message names its all-reduce, Gloo.
        return "Gloo" in str(error)
    errors = tensorflow("A strategy").errors
    return isinstance(error, errors.AbortedError | errors.CancelledError | errors.UnavailableError)


def _sum_over_workers(strategy: Strategy, values: Array) -> Array:
    if len(worker_names(strategy)) == 1:
        return values
    if not is_on_tensorflow():
        return sum_over_processes(values)
    tf = tensorflow("A strategy")
    per_worker = len(strategy.extended.worker_devices)
    spread = strategy.experimental_distribute_values_from_function(
        lambda replica: tf.constant(values * (replica.replica_id_in_sync_group % per_worker == 0))
    )
    return np.asarray(strategy.reduce("SUM", spread, axis=None))
