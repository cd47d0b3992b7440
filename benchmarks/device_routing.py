"""Times each routing layer beside its usual form, on JAX and whatever device it has.

    KERAS_BACKEND=jax python -m benchmarks.device_routing

Prints a Markdown table. Leave the device otherwise idle.
"""

import argparse
import statistics
import time
from dataclasses import replace

import jax
import keras

from benchmarks.backends import Jax
from benchmarks.measure import Job, _new_inputs, new_layer

_CONV = Job("conv", batch=16, side=8, children=32, child_dim=8, parents=32, dim=8)
# Each layer has the sizes of its own benchmark, and is paired with the name of its baseline.
_LAYERS = {
    "CapsuleLayer": (Job(), "einsum"),
    "ConvCapsule2D": (_CONV, "plain_conv"),
    "DeepCapsConv": (replace(_CONV, layer="deepcaps"), "plain_deepcaps"),
    "MatrixConvCapsule2D": (
        Job("matrix", batch=16, side=16, children=8, parents=16),
        "textbook_em",
    ),
}
_ROUNDS, _STEPS = 9, 20


def step_ms_and_mb(job: Job) -> tuple[float, float]:
    """Returns a training step's median time, and the working memory that XLA plans for it."""
    layer, inputs = new_layer(job), _new_inputs(job)
    layer.build(keras.tree.map_structure(lambda each: tuple(each.shape), inputs))
    weights = [each.value for each in layer.trainable_variables]
    step = jax.jit(Jax().gradients(layer)).lower(weights, inputs).compile()
    times = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        # As in `fit`, the host queues steps without waiting for each.
        jax.block_until_ready([step(weights, inputs) for _ in range(_STEPS)])
        times.append((time.perf_counter() - start) / _STEPS)
    return 1000 * statistics.median(times), step.memory_analysis().temp_size_in_bytes / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=list(_LAYERS), metavar="LAYER")
    parser.add_argument("--batch", type=int, default=128)
    arguments = parser.parse_args()
    if keras.backend.backend() != "jax":
        parser.error("this needs KERAS_BACKEND=jax")

    print(
        f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, batch {arguments.batch}\n\n"
        "| Layer | Ours, ms | Usual form, ms | Ratio | Ours, MB | Usual form, MB |\n"
        "|---|--:|--:|--:|--:|--:|"
    )
    for name in arguments.only or _LAYERS:
        job, baseline = _LAYERS[name]
        job = replace(job, batch=arguments.batch)
        (ms, mb), (other_ms, other_mb) = map(step_ms_and_mb, (job, replace(job, layer=baseline)))
        print(
            f"| `{name}` | {ms:.2f} | {other_ms:.2f} | {other_ms / ms:.1f} | {mb:.0f} "
            f"| {other_mb:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
