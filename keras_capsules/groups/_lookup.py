"""Turns a user's `group` argument into a `Group`."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
from keras import ops

from keras_capsules._common.arguments import invalid, positive_int
from keras_capsules._common.types import Shape, Tensor
from keras_capsules.groups._group import Group
from keras_capsules.groups._so2 import SO2
from keras_capsules.groups._so3 import SO3

_BY_NAME: dict[str, type[Group]] = {"so2": SO2, "so3": SO3}


def get_group(group: Any) -> Group:
    """Takes a name, a `Group`, or a saved one."""
    if isinstance(group, str) and group.lower() in _BY_NAME:
        return _BY_NAME[group.lower()]()
    if isinstance(group, Mapping) and "class_name" in group:
        group = keras.saving.deserialize_keras_object(group)
    if not isinstance(group, Group):
        allowed = "'so2', 'so3' or an instance of `kc.groups.Group`"
        raise invalid("group", allowed, group, "For example, pass `kc.groups.Translation(2)`.")
    for size in ("dim", "num_parameters"):
        positive_int(f"{type(group).__name__}.{size}", getattr(group, size, None))
    _check_shapes(group)
    return group


def _check_shapes(group: Group) -> None:
    """Checks the shapes that a user's group returns, so that an error names the method at fault."""
    many, one = (
        group.from_parameters(ops.zeros((2, count, group.num_parameters))) for count in (3, 1)
    )
    checks: dict[str, tuple[Callable[[], Tensor], Shape]] = {
        "from_parameters": (lambda: many, (2, 3, group.dim)),
        "compose": (lambda: group.compose(one, many), (2, 3, group.dim)),
        "mean": (lambda: group.mean(many, ops.ones((2, 3))), (2, group.dim)),
        "distance": (lambda: group.distance(one, many), (2, 3)),
    }
    for name, (method, expected) in checks.items():
        if (found := tuple(method().shape)) != expected:
            raise ValueError(
                f"`{type(group).__name__}.{name}` must give shape {expected} for a batch of 2 "
                f"times 3 elements. Received: shape {found}."
            )
