import pytest

from tests.support import only_on, run_python

pytestmark = [pytest.mark.release, only_on("jax")]


def test_the_routing_benchmark_compares_each_layer_with_its_baseline():
    table = run_python("-m", "benchmarks.device_routing", "--batch", 1).stdout
    rows = [line.split("|")[2:5] for line in table.splitlines() if line.startswith("| `")]
    assert len(rows) == 4
    for ours, usual, ratio in (map(float, row) for row in rows):
        assert ratio == pytest.approx(usual / ours, rel=0.05, abs=0.06)
