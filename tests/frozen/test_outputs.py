"""A script that reads the command's output keeps working."""

import pytest

from tests.frozen import outputs


@pytest.mark.filterwarnings("ignore::keras_capsules.export.ExportWarning")
def test_keys_are_those_on_record(tmp_path):
    now, recorded = outputs.current(tmp_path), outputs.recorded()
    assert [each for each in recorded if each not in now] == [], "Released keys are gone."
    assert now == recorded, "Run `python -m tests.frozen.record`."
