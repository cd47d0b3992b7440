"""Which ops TFLite Micro has, on which types. It also runs the ops that an Ethos-U leaves out."""

from collections.abc import Iterable

from keras_capsules.export._tflite.graph import ETHOS_U_OP, Op
from keras_capsules.export._tflite.quantizer.kernels import MICRO_SOFTMAX_LIMIT

# The ops of TFLite Micro. `MicroMutableOpResolver` has a method for each, such as `AddConv2D`.
_MICRO_OPS = """
    Abs Add AddN ArgMax ArgMin AveragePool2D BatchMatMul BatchToSpaceNd BroadcastArgs BroadcastTo
    Cast Ceil Concatenation Conv2D Cos CumSum DepthToSpace DepthwiseConv2D Dequantize Div Elu
    EmbeddingLookup Equal Exp ExpandDims Fill Floor FloorDiv FloorMod FullyConnected Gather GatherNd
    Greater GreaterEqual HardSwish If L2Normalization L2Pool2D LeakyRelu Less LessEqual Log
    LogSoftmax LogicalAnd LogicalNot LogicalOr Logistic MaxPool2D Maximum Mean Minimum MirrorPad Mul
    Neg NotEqual Pack Pad PadV2 Prelu Quantize ReduceMax ReduceMin Relu Relu6 Reshape ResizeBilinear
    ResizeNearestNeighbor ReverseV2 Round Rsqrt SelectV2 Shape Sin Slice Softmax SpaceToBatchNd
    SpaceToDepth Split SplitV Sqrt Square SquaredDifference Squeeze StridedSlice Sub Sum Tanh
    Transpose TransposeConv Unpack While ZerosLike
"""


_METHODS = {name.upper(): f"Add{name}" for name in _MICRO_OPS.split()}


_FLOAT_ONLY = {"LOG", "SQRT", "EXP"}
_NOT_IN_INT16 = {"DIV", "GATHER", "REDUCE_MAX", "REDUCE_MIN"}
_MAX_RANKS = {"STRIDED_SLICE": 4, "SLICE": 5, "TRANSPOSE": 5}


def resolver_method(op: Op) -> str:
    return "AddEthosU" if op.name == ETHOS_U_OP else _METHODS[op.name.replace("_", "")]


def obstacles(ops: Iterable[Op]) -> str:
    """Says what TFLite Micro lacks for these ops, and in which layer each lack first occurs."""
    found: dict[str, str | None] = {}
    for op in ops:
        if op.name != ETHOS_U_OP and (obstacle := _obstacle(op)):
            found.setdefault(obstacle, op.layer)
    return ", ".join(
        f"{obstacle} in the layer '{layer}'" if layer else obstacle
        for obstacle, layer in found.items()
    )


def _obstacle(op: Op) -> str | None:
    dtypes = {each.dtype for each in op.tensors}
    if op.name.replace("_", "") not in _METHODS:
        return f"the op {op.name}"
    if any(-1 in each.shape for each in op.tensors):
        return "a dynamic batch"
    if "int16" in dtypes and op.name in _NOT_IN_INT16:
        return f"{op.name} on int16 tensors"
    if "uint8" in dtypes and not op.name.endswith("QUANTIZE"):
        return f"{op.name} on uint8 tensors"
    if op.name == "SOFTMAX" and "int8" in dtypes and op.inputs[0].shape[-1] >= MICRO_SOFTMAX_LIMIT:
        return f"an int8 SOFTMAX over {MICRO_SOFTMAX_LIMIT} values or more"
    if op.name in _MAX_RANKS and len(op.inputs[0].shape) > _MAX_RANKS[op.name]:
        return f"a {op.name} of more than {_MAX_RANKS[op.name]} axes"
    if "float16" in dtypes:
        return "float16 weights"
    if {"float32", "int8"} <= dtypes and not op.name.endswith("QUANTIZE"):
        return "int8 weights on float activations"
    return f"an integer {op.name}" if op.name in _FLOAT_ONLY and not op.touches_float else None
