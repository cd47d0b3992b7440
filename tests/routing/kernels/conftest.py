import pytest

from keras_capsules.routing._kernels.interface import Callbacks
from tests.support import BACKEND


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The names of the kernels' passes that have run."""
    if BACKEND == "torch":
        pytest.skip("torch takes stock ops")
    names = []

    def record(name, method):
        monkeypatch.setattr(Callbacks, name, lambda *given: names.append(name) or method(*given))

    for name in ("forward", "backward"):
        record(name, getattr(Callbacks, name))
    return names
