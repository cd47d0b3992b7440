import json
import re

import numpy as np
import pytest

import keras_capsules as kc
from tests.distribute.cluster import workers
from tests.distribute.families import FAMILIES
from tests.distribute.test_replicas import assert_same_logs
from tests.distribute.worker import outcome
from tests.support import assert_close, only_on


@pytest.mark.release
@only_on("tensorflow", "jax")
def test_two_workers_train_as_one_device(tmp_path):
    names = list(FAMILIES)
    folders = tmp_path / "chief", tmp_path / "other"
    with workers(["-m", "tests.distribute.worker", *names], *folders) as (chief, other):
        expected = {name: outcome(name, kc.distribute.get_strategy()) for name in names}
        shards = [json.loads(re.search("Shards: (.*)", x.output())[1]) for x in (chief, other)]
    first_epoch, second_epoch = np.concatenate(shards, 1).tolist()
    assert first_epoch != second_epoch
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(16))
    assert list(folders[1].iterdir()) == []
    found = json.loads((folders[0] / "out/outcomes.json").read_text())
    for name in names:
        assert_close(*(np.array(each[name]["weights"]) for each in (found, expected)), atol=1e-5)
        assert_same_logs(found[name]["history"], expected[name]["history"])
