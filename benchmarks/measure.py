"""Measures one layer at one size, in a process of its own."""

import dataclasses
import functools
import importlib.util
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_LEAST_CALLS = 5


@dataclass(frozen=True)
class Job:
    """What to measure. `layer` is a name in `_new_layer`, or the path of the peer.

    `side` is that of a convolution's square grid, and 0 for a dense layer.
    """

    layer: str = "ours"
    xla: bool = False
    share_weights: bool = False
    batch: int = 64
    side: int = 0
    children: int = 1152
    child_dim: int = 8
    parents: int = 10
    dim: int = 16
    seconds: float = 1.5


@dataclass(frozen=True)
class Measurement:
    """Median times, and the peak memory above that of the idle framework."""

    forward_ms: float
    step_ms: float
    peak_mb: float
    first_step_s: float


def measure(job: Job) -> Measurement:
    """Starts a new process, since peak memory never goes down in an old one."""
    process = subprocess.run(
        [sys.executable, "-m", "benchmarks.measure", json.dumps(dataclasses.asdict(job))],
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
        check=False,
    )
    if process.returncode:
        raise RuntimeError(f"{job} failed:\n{process.stderr[-2000:]}")
    return Measurement(**json.loads(process.stdout.splitlines()[-1]))


def _measure_here(job: Job) -> Measurement:
    import tensorflow as tf

    layer = _new_layer(job)
    grid = (job.side, job.side) if job.side else ()
    shape = (job.batch, *grid, job.children, job.child_dim)
    inputs = 0.5 * tf.math.l2_normalize(tf.random.normal(shape, seed=0), axis=-1)
    idle_mb = _peak_mb()

    def step(inputs: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            loss = tf.reduce_sum(tf.square(layer(inputs)))
        return tape.gradient(loss, [inputs, *layer.trainable_weights])

    compiled_step = tf.function(step, jit_compile=job.xla)
    start = time.perf_counter()
    layer.build(shape)
    _wait_for(compiled_step(inputs))
    first_step_s = time.perf_counter() - start
    step_ms = _median_ms(lambda: compiled_step(inputs), job.seconds)
    peak_mb = _peak_mb() - idle_mb

    forward = tf.function(layer, jit_compile=job.xla)
    forward_ms = _median_ms(lambda: [forward(inputs)], job.seconds / 2)
    return Measurement(forward_ms, step_ms, peak_mb, first_step_s)


def _new_layer(job: Job) -> Any:
    import keras_capsules as kc
    from benchmarks.baselines import ConvBaseline, DeepCapsBaseline, EinsumBaseline, TiledBaseline

    layers: dict[str, Any] = {
        "ours": kc.CapsuleLayer,
        "tiled": TiledBaseline,
        "einsum": EinsumBaseline,
    }
    if job.layer in layers:
        return layers[job.layer](job.parents, job.dim, share_weights=job.share_weights)
    convolutions: dict[str, Any] = {
        "conv": functools.partial(kc.layers.ConvCapsule2D, kernel_size=3, padding="same"),
        "deepcaps": kc.layers.DeepCapsConv,
        "plain_conv": ConvBaseline,
        "plain_deepcaps": DeepCapsBaseline,
    }
    if job.layer in convolutions:
        return convolutions[job.layer](job.parents, job.dim)
    spec = importlib.util.spec_from_file_location("peer", job.layer)
    if spec is None or spec.loader is None:
        raise ImportError(f"'{job.layer}' is not a Python file.")
    peer = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(peer)
    return peer.CapsuleLayer(job.parents, job.dim)


def _median_ms(function: Callable[[], list[Any]], seconds: float) -> float:
    _wait_for(function())
    times: list[float] = []
    while len(times) < _LEAST_CALLS or sum(times) < seconds:
        start = time.perf_counter()
        _wait_for(function())
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def _wait_for(tensors: list[Any]) -> None:
    # An accelerator returns before it has finished.
    for tensor in tensors:
        if "CPU" not in tensor.device:
            tensor.numpy()


def _peak_mb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


if __name__ == "__main__":
    print(json.dumps(dataclasses.asdict(_measure_here(Job(**json.loads(sys.argv[1]))))))
