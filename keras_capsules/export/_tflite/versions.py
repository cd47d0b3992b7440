"""The version of each op, and the oldest runtime that has them all.

A runtime refuses a file with a version that it lacks, which is better than failing later. The facts
are from LiteRT's `op_version.cc` and `runtime_version.cc`.
"""

from collections.abc import Iterable

from keras_capsules.export._tflite.graph import Op

# An op's version on int8, and on int16. Where none is listed, the types make no difference.
_BY_TYPE = {
    **dict.fromkeys(("ABS", "ADD", "BATCH_MATMUL", "CONCATENATION", "DEQUANTIZE"), (2, 3)),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "MEAN", "REDUCE_MAX", "REDUCE_MIN"), (2, 3)),
    **dict.fromkeys(("LOGISTIC", "RELU", "RELU6", "RSQRT", "SOFTMAX", "TANH", "TOPK_V2"), (2, 3)),
    **dict.fromkeys(("MIRROR_PAD", "PACK", "PAD", "PADV2"), (2, 3)),
    **dict.fromkeys(("GATHER", "MAXIMUM", "MINIMUM", "MUL", "SLICE", "SPLIT", "UNPACK"), (2, 4)),
    **dict.fromkeys(("BATCH_TO_SPACE_ND", "SPACE_TO_BATCH_ND"), (2, 4)),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), (2, 4)),
    **dict.fromkeys(("SUB", "TRANSPOSE"), (2, 5)),
    **dict.fromkeys(("EXP", "LOG", "SQRT", "TRANSPOSE_CONV"), (2, 2)),
    **dict.fromkeys(("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "SELECT", "SPLIT_V"), (2, 1)),
    **dict.fromkeys(("STRIDED_SLICE", "SUM"), (2, 1)),
    **dict.fromkeys(("BROADCAST_TO", "FILL"), (3, 3)),
    **dict.fromkeys(("CAST", "REVERSE_V2", "TILE"), (3, 1)),
    "CONV_2D": (3, 4),
    "DEPTHWISE_CONV_2D": (3, 5),
    "FULLY_CONNECTED": (4, 7),
    "GATHER_ND": (1, 3),
    "LEAKY_RELU": (1, 2),
}
# The least version that takes more than four axes.
_HIGH_RANK = {"PAD": 4, "PADV2": 4, "SELECT": 3, "SLICE": 5, "STRIDED_SLICE": 4, "TRANSPOSE": 4}
_HIGH_RANK |= {"DIV": 2, "MAXIMUM": 3, "MINIMUM": 3, "SUB": 3}

# Signatures, by which our files name their inputs and outputs, came with TensorFlow Lite 2.5.
_OLDEST_MINOR = 5
# For later releases 2.x: the op versions that each one added.
_ADDED = {
    6: "ABS:4 ADD:4 BROADCAST_ARGS:1 CONV_3D_TRANSPOSE:1 MUL:5 PAD:4 PADV2:4 REDUCE_ALL:1 "
    "REDUCE_PROD:2 STRIDED_SLICE:6 ASSIGN_VARIABLE:1 READ_VARIABLE:1 VAR_HANDLE:1",
    7: "CAST:2 DEQUANTIZE:5 QUANTIZE:3",
    8: "CAST:3 TILE:3 WHERE:2 BUCKETIZE:1 MULTINOMIAL:1 RANDOM_STANDARD_NORMAL:1 RANDOM_UNIFORM:1",
    9: "ARG_MAX:3 ARG_MIN:3 CAST:4 CONV_2D:6 DYNAMIC_UPDATE_SLICE:1 GELU:1",
    10: "ATAN2:1 RELU_0_TO_1:1 UNSORTED_SEGMENT_MAX:1 UNSORTED_SEGMENT_PROD:1 "
    "UNSORTED_SEGMENT_SUM:1",
    11: "CONV_2D:7 DEPTHWISE_CONV_2D:7 FULLY_CONNECTED:10 MUL:6 SIGN:1 UNSORTED_SEGMENT_MIN:1",
    12: "ABS:5 BATCH_TO_SPACE_ND:4 CAST:5 EXP:2 FILL:4 MIRROR_PAD:3 SELECT:3 SELECT_V2:2 SIGN:2 "
    "SPACE_TO_BATCH_ND:4 TRANSPOSE:6",
    13: "ADD:5 BITCAST:1 BITWISE_XOR:1 EQUAL:4 FLOOR_DIV:3 FLOOR_MOD:2 GATHER:6 GATHER_ND:4 "
    "GREATER_EQUAL:3 LESS:3 MUL:7 PACK:4 RIGHT_SHIFT:1 TOPK_V2:3 TRANSPOSE_CONV:4",
    14: "CONCATENATION:4 RANGE:2 SLICE:6 STRIDED_SLICE:7",
    15: "CAST:6 CONV_2D:8 FULLY_CONNECTED:11 GATHER:7 LOG:2 RSQRT:3 TRANSPOSE_CONV:5",
    16: "GATHER_ND:5",
    17: "CAST:7 DYNAMIC_UPDATE_SLICE:2 FULLY_CONNECTED:12",
    18: "DEQUANTIZE:6 EMBEDDING_LOOKUP:4 FULLY_CONNECTED:13",
    20: "PAD:5 PADV2:5",
    21: "EQUAL:5 NOT_EQUAL:4 SQRT:2",
    22: "TRANSPOSE:8",
}
# For each of those after 2.17, a release of LiteRT that was tried and has its op versions.
_LITERT_NAMES = {18: "LiteRT 1.4", 20: "LiteRT 2.1", 21: "LiteRT 2.1", 22: "LiteRT 2.4"}
_FIRST_RELEASE = [
    (entry.partition(":")[0], int(entry.partition(":")[2]), minor)
    for minor, entries in _ADDED.items()
    for entry in entries.split()
]


def op_version(op: Op) -> int:
    """Returns the version that an op's types, shapes and options need.

    `op.version` is the least, since it is the converter's finding for any op that came from there.
    """
    if not op.inputs or op.inputs[0] is None:
        return op.version
    x = op.inputs[{"FILL": 1, "SPLIT": 1, "TRANSPOSE_CONV": 2}.get(op.name, 0)]
    by_type = dict(zip(("int8", "int16"), _BY_TYPE.get(op.name, (1, 1)), strict=True))
    by_rank = _HIGH_RANK.get(op.name, 1) if len(x.shape) > 4 else 1
    # The converter gives all slices the version for booleans if one needs it, and that one may go.
    is_inherited = (op.name, op.version) == ("STRIDED_SLICE", 3) and x.dtype != "bool"
    return max(1 if is_inherited else op.version, by_type.get(x.dtype, 1), by_rank, _by_options(op))


def min_runtime_version(ops: Iterable[Op]) -> str:
    """Returns the number of a TensorFlow Lite release, as files state it."""
    minors = [_OLDEST_MINOR]
    for op in ops:
        version = op_version(op)
        minors += [x for name, first, x in _FIRST_RELEASE if name == op.name and version >= first]
    return f"2.{max(minors)}.0"


def _by_options(op: Op) -> int:
    x, settings, result = op.inputs[0], op.options, (op.outputs or op.inputs)[0]
    match op.name:
        case "CONV_2D" if x.shape[-1] not in (op.inputs[1].shape[-1], -1):
            return 6
        case "FULLY_CONNECTED" if settings.keepNumDims or len(op.inputs) == 2:
            return 6 if len(op.inputs) == 2 else 5
        case "TRANSPOSE_CONV" if settings.fusedActivationFunction or len(op.inputs) == 4:
            return 4 if settings.fusedActivationFunction else 3
        case "MUL" if x.quantization and x.scale * op.inputs[1].scale >= result.scale:
            return 3
        case "QUANTIZE" if result.dtype == "int16":
            return 2
        case "TRANSPOSE" if len(x.shape) > 5:
            return 6 if len(x.shape) == 6 else 8
    return 1


def runtime_name(version: str) -> str:
    """TensorFlow Lite's last release for phones was 2.17. Later ones are called LiteRT."""
    minor = int(version.split(".")[1])
    return _LITERT_NAMES[minor] if minor > 17 else f"TensorFlow Lite 2.{minor}"
