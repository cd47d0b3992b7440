"""Other processors and broken installations, each in a process of its own."""

import json
import platform

import pytest
from llvmlite import binding

from tests.support import run_python

SCRIPT = """
import json, sys, warnings
import numpy as np
{prelude}
from tests.routing.kernels.cases import LAYERS, assert_matches_reference, new_case, step
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for name in {names}:
        rng = np.random.default_rng(0)
        layer, x = new_case(name, rng, batch=1 if name == "many_children" else 5)
        assert_matches_reference(layer, x, step(layer, x), rng)
simd = sys.modules.get("keras_capsules.routing._kernels.simd")
messages = [str(each.message) for each in caught if each.category is UserWarning]
print(json.dumps([simd and simd.LANES, messages]))
"""


def lanes_and_warnings(prelude="", names="LAYERS", **environment):
    script = SCRIPT.format(prelude=prelude, names=names)
    return json.loads(run_python("-c", script, env=environment).stdout.splitlines()[-1])


@pytest.mark.release
@pytest.mark.parametrize(
    ("cpu", "features", "lanes"),
    [("skylake-avx512", "+avx512f", 16), ("haswell", "+avx2", 8), ("x86-64", "+sse2", 4)],
)
def test_each_width_of_vectors(cpu, features, lanes, tmp_path):
    is_x86 = platform.machine() in ("x86_64", "AMD64")
    if not is_x86 or features not in binding.get_host_cpu_features().flatten():
        pytest.skip(f"this processor lacks {features}")
    target = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    assert lanes_and_warnings(**target, NUMBA_CACHE_DIR=str(tmp_path)) == [lanes, []]


def test_without_numba_training_goes_on_with_one_warning():
    lanes, (message,) = lanes_and_warnings("sys.modules['numba'] = None", ["dense", "matrix"])
    assert lanes is None
    assert "Numba failed to load" in message


@pytest.mark.release
def test_without_a_writable_cache_the_kernels_run_with_one_warning():
    # Permissions do not bind root, and Numba tries each folder by making a temporary file in it.
    prelude = """
import tempfile
def refuse(*args, **kwargs): raise PermissionError("read-only")
tempfile.TemporaryFile = refuse
"""
    lanes, (message,) = lanes_and_warnings(prelude, ["dense", "matrix"])
    assert lanes
    assert "NUMBA_CACHE_DIR" in message


@pytest.mark.release
def test_a_second_process_compiles_nothing(tmp_path):
    def files():
        lanes_and_warnings(NUMBA_CACHE_DIR=str(tmp_path))
        return {each: each.stat().st_mtime_ns for each in tmp_path.rglob("*.nbc")}

    first = files()
    assert first
    assert files() == first
    # One version of each kernel serves all these layers.
    assert all(each.name.endswith(".1.nbc") for each in first)
