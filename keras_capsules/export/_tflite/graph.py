"""A TFLite file's graph, in a form that is easy to rewrite."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from keras_capsules._common.types import Array

# The custom op into which Vela gathers all that an Ethos-U runs.
ETHOS_U_OP = "ethos-u"


@dataclass(frozen=True, eq=False)
class QuantizationParams:
    """Maps an integer tensor's values to real numbers: `scale * (value - zero_point)`.

    Attributes:
        scale: One for the tensor, or one for each place along `axis`.
    """

    scale: Any
    zero_point: Any = 0
    axis: int = 0


@dataclass(eq=False)
class Value:
    """A tensor.

    Attributes:
        shape: With -1 for a size that is chosen at run time.
        data: The content of a constant.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    data: Array | None = None
    quantization: QuantizationParams | None = None
    is_variable: bool = False

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def scale(self) -> float:
        """That of a quantized tensor with one scale."""
        return float(np.max(self.quantization.scale)) if self.quantization else 1.0

    @property
    def zero_point(self) -> int:
        return int(np.max(self.quantization.zero_point)) if self.quantization else 0

    @property
    def number(self) -> float | None:
        """The value of a float constant that has only one, and otherwise None."""
        if self.data is None or not self.is_float or not self.data.size:
            return None
        return float(self.data.flat[0]) if (self.data == self.data.flat[0]).all() else None

    def like(self, **changes: Any) -> "Value":
        """Returns a new tensor to compute, which differs from this one by `changes`."""
        changes.setdefault("data", None)
        return replace(self, **changes)


@dataclass(eq=False)
class Op:
    """An operation.

    Attributes:
        name: Its builtin name, such as CONV_2D.
        inputs: With None for an optional one that is absent.
        options: An object of LiteRT's schema, such as `Conv2DOptionsT`.
        version: The least version of the kernel that can run it.
        layer: The name of the Keras layer that it came from, in a finished file.
    """

    name: str
    inputs: list[Any]
    outputs: list[Value]
    options: Any = None
    version: int = 1
    layer: str | None = None

    @property
    def tensors(self) -> list[Value]:
        return [each for each in (*self.inputs, *self.outputs) if each is not None]

    @property
    def touches_float(self) -> bool:
        return any(each.is_float for each in self.tensors)


@dataclass
class Graph:
    """Ops in the order in which they run, between named inputs and outputs."""

    inputs: dict[str, Value]
    outputs: dict[str, Value]
    ops: list[Op] = field(default_factory=list)

    def rewritten(self, rewrite: Callable[[Op], Iterable[Op]]) -> "Graph":
        """Replaces each op, and drops those that no output then needs."""
        needed, kept = set(self.outputs.values()), []
        for op in reversed([new for old in self.ops for new in rewrite(old)]):
            # An op without outputs is there for its effect, as an assignment is.
            if needed.intersection(op.outputs) or not op.outputs:
                needed.update(op.inputs)
                kept.append(op)
        return replace(self, ops=kept[::-1])


def constant(
    values: Any, dtype: str = "float32", quantization: QuantizationParams | None = None
) -> Value:
    data = np.asarray(values, dtype)
    return Value("constant", data.shape, dtype, data, quantization)


def new_op(name: str, inputs: Sequence[Any], output: Value, settings: Any = None) -> Op:
    """Gives arithmetic its default options, which LiteRT does not assume."""
    if settings is None and name in ("ADD", "SUB", "MUL", "DIV"):
        settings = options(name.title())
    return Op(name, list(inputs), [output], settings)


def reshape(source: Value, target: Value) -> Op:
    return Op("RESHAPE", [source, constant(target.shape, "int32")], [target])


def options(kind: str, **fields: Any) -> Any:
    """Returns the schema's options of a kind, such as `"Mul"`."""
    from ai_edge_litert import schema_py_generated as schema

    made = getattr(schema, f"{kind}OptionsT")()
    vars(made).update(fields)
    return made


def highest_rank(ops: Sequence[Op]) -> int:
    return max((len(each.shape) for op in ops for each in op.tensors), default=0)
