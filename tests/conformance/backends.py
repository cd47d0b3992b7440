"""The conformance checks on JAX and torch, against what TensorFlow computed.

    python -m tests.conformance.backends record FOLDER
    KERAS_BACKEND=jax python -m tests.conformance.backends check FOLDER
    python -m tests.conformance.backends return FOLDER

The second command cannot import TensorFlow, and may run on another machine, such as one with
a GPU. The third opens the files that it saved.
"""

import argparse
import functools
import json
import os
import sys
import traceback
import warnings
from pathlib import Path

if "check" in sys.argv[1:]:
    sys.modules["tensorflow"] = None
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
    # A GPU would otherwise multiply with ten bits.
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"

import keras
import numpy as np
from keras import ops

import keras_capsules as kc
from keras_capsules._common.backend import device_kind, to_numpy
from tests.conformance import training
from tests.conformance.table import CASES, Case, Values
from tests.distribute.families import FAMILIES
from tests.support import BACKEND, gradients_of


class Function(keras.Layer):
    """Makes a row of something that is no layer."""

    def __init__(self, name, **kwargs):
        super().__init__(name=name, **{**kwargs, "dtype": "float32"})
        self.loss = getattr(kc.losses, name)(reduction=None) if name in kc.losses.__all__ else None

    def build(self, input_shape):
        self.gain = self.add_weight(shape=(), initializer="ones")

    def call(self, x):
        x = self.gain * x
        if self.loss is not None:
            return self.loss(ops.argmax(x[:, 0], -1), ops.sigmoid(x[:, 1]))
        group = GROUPS[self.name]
        poses = group.from_parameters(ops.tanh(x[..., : group.num_parameters]))
        mean = group.mean(poses, ops.sigmoid(x[..., -1]))
        relative = group.compose(group.inverse(poses[:, 0]), mean)
        return [relative, group.distance(poses[:, 1], mean), group.similarity(poses[:, 2], mean)]


GROUPS = {
    "SO2": kc.groups.SO2(),
    "SO3": kc.groups.SO3(),
    "Translation": kc.groups.Translation(2),
    "GeneralLinear": kc.groups.GeneralLinear(2),
    "Product": kc.groups.Product(kc.groups.SO2(), kc.groups.SO3()),
}
assert {*GROUPS, "Group"} == set(kc.groups.__all__)
ROWS = [
    *CASES,
    *(Case(Function, Values((3, 5)), {"name": x}, x) for x in [*GROUPS, *kc.losses.__all__]),
]
# `--quick` checks one layer of each family, and trains one model.
QUICK_ROWS = {"CapsuleLayer", "DeepCapsConv", "MatrixConvCapsule2D", "GroupConvCapsule2D"}
QUICK_ROWS |= {"ObjectCapsuleDecoder", "Function-MarginLoss"}
QUICK_TO_TRAIN = ["CapsuleClassifier"]


def weighted_total(outputs):
    flat = [ops.reshape(ops.cast(each, "float32"), (-1,)) for each in keras.tree.flatten(outputs)]
    values = ops.concatenate(flat)
    return ops.mean(values * ops.cos(ops.arange(values.shape[0], dtype="float32")))


def record(case, path):
    model = case.model()
    results = step_of(model)(case.sample(3))
    model.save(path.with_suffix(".keras"))
    np.savez(path.with_suffix(".npz"), *keras.tree.flatten(results))


def step_of(model):
    """Returns a function from inputs to flat lists of outputs and of gradients."""
    if BACKEND == "jax":
        return compiled_for_jax(model)

    def run(x):
        def total(_):
            outputs = model(x)
            return weighted_total(outputs), keras.tree.flatten(outputs)

        if not model.trainable_variables:
            return to_numpy(total(None)[1]), []
        return to_numpy(gradients_of(total, [], model.trainable_variables))

    return run


def compiled_for_jax(model):
    import jax

    def total(weights, x):
        outputs, _ = model.stateless_call(weights, model.non_trainable_variables, x)
        return weighted_total(outputs), outputs

    step = jax.jit(jax.grad(total, has_aux=True))
    weights = [each.value for each in model.trainable_variables]

    def run(x):
        gradients, outputs = step(weights, x)
        return [np.array(each) for each in keras.tree.flatten(outputs)], list(gradients)

    return run


def assert_close(found, expected, atol=1e-4):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-3, atol=atol, equal_nan=False)


def assert_finite(results):
    assert all(np.isfinite(each).all() for each in keras.tree.flatten(results))


def assert_as_promised(outputs, model, case):
    promised = keras.tree.flatten(model(case.symbolic()))
    assert [(x.shape, x.dtype) for x in outputs] == [((3, *x.shape[1:]), x.dtype) for x in promised]


def check(case, path):
    model = keras.saving.load_model(path.with_suffix(".keras"), {"Function": Function})
    if BACKEND == "torch":
        # Keras clears only these gradients between steps, and knows a weight by its path.
        parameters = {id(each) for each in model.parameters()}
        assert [x.path for x in model.trainable_variables if id(x.value) not in parameters] == []
    step, x = step_of(model), case.sample(3)
    outputs, gradients = step(x)
    assert_close(outputs + gradients, np.load(path.with_suffix(".npz")).values())
    assert_as_promised(outputs, model, case)
    assert not gradients or any(np.any(each) for each in gradients)
    for scale in (0, 1e30):
        assert_finite(step(case.sample(3, scale)))
    last_alone, _ = step(keras.tree.map_structure(lambda each: each[[2, 2, 2]], x))
    assert_close([each[0] for each in last_alone], [each[2] for each in outputs])

    config = json.loads(json.dumps(keras.saving.serialize_keras_object(model)))
    copy = keras.saving.deserialize_keras_object(config, {"Function": Function})
    assert [each.shape for each in copy.weights] == [each.shape for each in model.weights]

    keras.config.set_dtype_policy("mixed_float16")
    mixed = case.model()
    mixed.set_weights(model.get_weights())
    results = step_of(mixed)(x)
    assert_finite(results)
    assert_as_promised(results[0], mixed, case)
    assert_close(results[0], outputs, atol=0.02)


def rows_to_run(arguments):
    """Yields each row's name, and a function that records or checks it."""
    command, folder = arguments.command, arguments.folder
    for case in ROWS if command != "return" else []:
        if case.id in QUICK_ROWS or not arguments.quick:
            run = record if command == "record" else check
            yield case.id, functools.partial(run, case, folder / case.id)
    run = {"record": training.record, "check": training.check, "return": training.check_return}
    for name in QUICK_TO_TRAIN if arguments.quick else FAMILIES:
        yield f"training {name}", functools.partial(run[command], name, folder / f"train-{name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=["record", "check", "return"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--quick", action="store_true", help="check a sample of the rows")
    parser.add_argument("--only", default="", metavar="TEXT", help="that a row's name must hold")
    parser.add_argument("--part", nargs=2, type=int, default=(1, 1), metavar=("K", "OF_N"))
    arguments = parser.parse_args()
    part, parts = arguments.part
    rows = [row for row in rows_to_run(arguments) if arguments.only in row[0]][part - 1 :: parts]
    arguments.folder.mkdir(parents=True, exist_ok=True)

    # As in pytest, a warning is a fault.
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "__array__ implementation doesn.t accept a copy keyword")
    passed = 0
    for name, run in rows:
        keras.config.set_dtype_policy("float32")
        keras.utils.set_random_seed(0)
        try:
            if (difference := run()) is not None:
                print(f"{name}: the loss differs from TensorFlow's by {difference:.0e}", flush=True)
            passed += 1
        except Exception:
            print(f"FAILED {name}: {traceback.format_exc()}", flush=True)
    print(
        f"{arguments.command}: {passed} of {len(rows)} rows pass with {BACKEND} on {device_kind()}"
    )
    return not rows or passed < len(rows)


if __name__ == "__main__":
    sys.exit(main())
