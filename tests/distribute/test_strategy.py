import json
from unittest import mock

import pytest

import _keras_capsules_flags as offered
from keras_capsules.distribute import _strategy, get_strategy
from tests.support import tf

MIRRORED = "keras_capsules.distribute._mirrored"
TWO_WORKERS = {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}
FIRST = {"type": "worker", "index": 0}


@pytest.fixture(autouse=True)
def cloud(monkeypatch):
    """Stands in for everything that would look for a TPU or for other workers."""
    for name in ("TF_CONFIG", "TPU_NAME", "COLAB_TPU_ADDR", "TPU_ACCELERATOR_TYPE"):
        monkeypatch.delenv(name, raising=False)
    cloud = mock.Mock()
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", cloud.resolve)
    monkeypatch.setattr(tf.config, "experimental_connect_to_cluster", cloud.connect)
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", cloud.initialize)
    monkeypatch.setattr(tf.distribute, "TPUStrategy", cloud.on_tpu)
    monkeypatch.setattr(f"{MIRRORED}.MultiWorkerMirroredStrategy", cloud.on_workers)
    yield cloud
    _strategy._on_tpu.cache_clear()
    _strategy._on_workers.cache_clear()


def test_a_plain_machine_gets_the_default_and_nothing_is_probed(cloud, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", " {} ")
    assert get_strategy() is tf.distribute.get_strategy()
    assert cloud.mock_calls == []


@pytest.mark.parametrize(
    ("arguments", "environment", "address"),
    [
        ({"name": "tpu"}, {}, "local"),
        ({"tpu": "mine"}, {"TPU_NAME": "other"}, "mine"),
        ({}, {"TPU_NAME": "pod", "TF_CONFIG": "ignored"}, "pod"),
        ({}, {"COLAB_TPU_ADDR": "127.0.0.1:8470"}, "grpc://127.0.0.1:8470"),
        ({}, {"TPU_ACCELERATOR_TYPE": "v5e-1"}, "local"),
    ],
)
def test_a_tpu_is_started_once(cloud, monkeypatch, arguments, environment, address):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert get_strategy(**arguments) is get_strategy(**arguments) is cloud.on_tpu.return_value
    resolver, call = cloud.resolve.return_value, mock.call
    started = [call.connect(resolver), call.initialize(resolver), call.on_tpu(resolver)]
    assert cloud.mock_calls == [call.resolve(address), *started]


def test_a_named_strategy_overrules_the_environment(cloud, monkeypatch):
    monkeypatch.setenv("TPU_NAME", "pod")
    monkeypatch.setenv("TF_CONFIG", "not JSON")
    assert get_strategy("default") is tf.distribute.get_strategy()
    assert cloud.mock_calls == []


def test_a_missing_tpu_is_explained(cloud):
    cloud.initialize.side_effect = tf.errors.NotFoundError(None, None, "No TPU devices\nand more")
    with pytest.raises(OSError, match=r"TPU 'local' \(No TPU devices\).*'default'"):
        get_strategy("tpu")


@pytest.mark.parametrize("count", [1, 2])
def test_only_several_gpus_are_mirrored(count, monkeypatch):
    gpus = [tf.config.LogicalDevice(f"/device:GPU:{index}", "GPU") for index in range(count)]
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind: gpus * (kind == "GPU"))
    monkeypatch.setattr(f"{MIRRORED}.MirroredStrategy", list)
    mirrored = ["/device:GPU:0", "/device:GPU:1"]
    assert get_strategy() == (mirrored if count == 2 else tf.distribute.get_strategy())


def test_a_process_has_one_mirrored_strategy(two_replicas):
    assert get_strategy("mirrored") is two_replicas


def test_a_sum_of_bytes_is_still_a_sum(two_replicas):
    values = two_replicas.run(lambda: tf.constant([1, 2], "uint8"))
    assert two_replicas.reduce("SUM", values, axis=None).numpy().tolist() == [2, 4]


def test_joining_is_announced_and_a_port_in_use_explained(cloud, monkeypatch, capsys):
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": TWO_WORKERS, "task": FIRST}))
    cloud.on_workers.side_effect = tf.errors.UnknownError(None, None, "Could not start gRPC server")
    with pytest.raises(OSError, match="holds this task's port"):
        get_strategy()
    assert "Waiting for all workers" in capsys.readouterr().err


def test_tf_config_asks_for_workers_and_a_late_call_is_explained(cloud, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": TWO_WORKERS, "task": FIRST}))
    cloud.on_workers.side_effect = [RuntimeError("must be configured at program startup"), "joined"]
    with pytest.raises(RuntimeError, match="top of the program"):
        get_strategy()
    assert get_strategy() == get_strategy() == "joined"


@pytest.mark.parametrize(
    ("config", "fault"),
    [
        ("", "it is not set"),
        ("{'cluster': 1}", "not JSON"),
        ([], 'no object under "cluster"'),
        ({"cluster": TWO_WORKERS}, 'no object under "task"'),
        ({"cluster": {"ps": ["a:1"]}, "task": FIRST}, 'not "ps"'),
        ({"cluster": {"worker": "a:1"}, "task": FIRST}, "host:port"),
        ({"cluster": {"worker": ["a"]}, "task": FIRST}, "host:port"),
        ({"cluster": {"worker": ["a:1", "a:1"]}, "task": FIRST}, "same address"),
        ({"cluster": {"chief": ["a:1", "a:2"]}, "task": FIRST}, "more than one chief"),
        ({"cluster": TWO_WORKERS, "task": {"type": "chief", "index": 0}}, "no address"),
        ({"cluster": TWO_WORKERS, "task": {"type": "worker", "index": 2}}, '"index"'),
        ({"cluster": TWO_WORKERS, "task": {"type": "worker"}}, '"index"'),
    ],
)
def test_a_malformed_tf_config_is_explained(cloud, monkeypatch, config, fault):
    monkeypatch.setenv("TF_CONFIG", config if isinstance(config, str) else json.dumps(config))
    with pytest.raises(ValueError, match=f"TF_CONFIG must .*{fault}.* Received"):
        get_strategy("multi_worker")
    assert cloud.mock_calls == []


@pytest.mark.parametrize(
    "arguments", [{"name": "gpu"}, {"tpu": 0}, {"name": "default", "tpu": "a"}]
)
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=f"`{list(arguments)[-1]}` must be"):
        get_strategy(**arguments)


def test_the_command_offers_what_the_library_does():
    assert (offered.STRATEGIES, offered.PRECISIONS) == (
        _strategy.STRATEGIES,
        _strategy.PRECISIONS,
    )
