"""What can be proved about TPUs and GPUs on a CPU."""

import json
import re

import keras
import numpy as np
import pytest

from keras_capsules._common import forms
from tests.conformance.table import CASES
from tests.distribute.families import FAMILIES, WHOLLY_IN_FLOAT32, compiled, data, families
from tests.support import (
    BACKEND,
    assert_close,
    only_on,
    outputs_and_gradients,
    run_python,
    slow,
    tf,
)


def flat_weights(model):
    return np.concatenate([each.numpy().ravel() for each in model.trainable_weights])


@pytest.mark.release
@only_on("tensorflow")
@pytest.mark.parametrize("name", FAMILIES)
def test_the_whole_step_compiles_in_bfloat16(name):
    keras.config.set_dtype_policy("mixed_bfloat16")
    plain = compiled(name)
    model, start = compiled(name, like=plain), flat_weights(plain)
    x, y = data(name, 6)
    batch = tf.nest.map_structure(tf.constant, (x,) if y is None else (x, y))
    step = tf.function(model.train_step, jit_compile=True)
    # Without XLA, the accelerator's form would meet oneDNN's faults, which the CPU's form avoids.
    expected = tf.function(plain.train_step)(batch)
    with forms.use_form(device="accelerator"):
        logs = step(batch)
        hlo = step.experimental_get_compiler_ir(batch)("hlo")
    assert ("bf16[" in hlo) != (name in WHOLLY_IN_FLOAT32)
    assert not re.findall(r"f64\[.*|\[[\d,]*(?:<=|\?).*", hlo)
    # Between ops, XLA may keep more than bfloat16's eight bits.
    assert float(logs["loss"]) == pytest.approx(float(expected["loss"]), rel=0.02)
    moved, wanted = flat_weights(model) - start, flat_weights(plain) - start
    # That row is deep, with layers of one filter, so single roundings do not average out.
    tolerance = 0.3 if name == "capsule_segmenter-ucaps" else 0.1
    assert np.linalg.norm(moved - wanted) < tolerance * np.linalg.norm(wanted)


@only_on("tensorflow")
@pytest.mark.release
def test_the_whole_step_traces_under_the_real_tpu_strategy():
    names = list(FAMILIES)
    output = run_python("-m", "tests.distribute.tpu_trace", *names, env={"TPU_NAME": ""}).stdout
    found = json.loads(output.splitlines()[-1])
    assert list(found) == names
    for name, facts in found.items():
        assert {"TPUReplicateMetadata", "CrossReplicaSum"} <= set(facts["ops"]), name
        assert not [op for op in facts["ops"] if "PyFunc" in op or op == "Where"], name
        assert ("bfloat16" in facts["types"]) != (name in WHOLLY_IN_FLOAT32), name
        assert "float64" not in facts["types"], name
        assert facts["unknown sizes"] == 0, name


@only_on("tensorflow")
@pytest.mark.parametrize(
    "case",
    [each if each.id in ("CapsuleLayer", "ConvCapsule2D") else slow(each) for each in CASES],
    ids=lambda case: case.id,
)
def test_both_forms_agree(case):
    model, results = case.model(), []
    for device in ("cpu", "accelerator"):
        with forms.use_form(device=device):
            results.append(outputs_and_gradients(model, case.sample(3), model.trainable_weights))
    assert_close(*results, atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", "gpu", "tpu"])
def test_the_devices_choose_the_form(device, monkeypatch):
    if BACKEND == "torch":
        monkeypatch.setattr(forms, "device_kind", lambda: device)
    monkeypatch.setattr(keras.distribution, "list_devices", lambda: ["cpu:0", f"{device}:0"])
    assert forms.current_form().uses_cache_blocks == (device == "cpu" and BACKEND != "jax")


@pytest.mark.parametrize("policy", [slow("mixed_float16"), "mixed_bfloat16"])
@pytest.mark.parametrize("name", families("CapsuleClassifier"))
def test_mixed_precision_learns_as_float32_does(name, policy):
    full = compiled(name, keras.optimizers.Adam(0.01))
    keras.config.set_dtype_policy(policy)
    mixed = compiled(name, keras.optimizers.Adam(0.01), like=full)
    is_scaled = isinstance(mixed.optimizer, keras.optimizers.LossScaleOptimizer)
    assert is_scaled == (policy == "mixed_float16")
    x, y = data(name, 6)
    # Batch by batch, so that no rising margin hides the progress.
    expected, found = (
        [model.train_on_batch(x, y, return_dict=True)["loss"] for _ in range(60)]
        for model in (full, mixed)
    )
    assert found[0] - found[-1] > 0.6 * (expected[0] - expected[-1]) > 0.01 * abs(expected[0])
