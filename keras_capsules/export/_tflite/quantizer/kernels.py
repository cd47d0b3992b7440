"""What LiteRT's integer kernels can do."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_capsules.export._tflite.graph import QuantizationParams

# Each table gives an op's version in 8 bits, then in 16, or None if it has no such kernel.
Versions = dict[str, tuple[int, int | None]]

# These ops only move or select values, so all their tensors share one scale.
SAME_SCALE: Versions = {
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "SHAPE", "ZEROS_LIKE"), (1, 1)),
    **dict.fromkeys(("SLICE", "SPLIT", "UNPACK", "GATHER", "MAXIMUM", "MINIMUM"), (2, 4)),
    **dict.fromkeys(("PAD", "PADV2", "PACK", "CONCATENATION", "REDUCE_MAX"), (2, 3)),
    **dict.fromkeys(("REDUCE_MIN", "MAX_POOL_2D", "AVERAGE_POOL_2D", "TOPK_V2"), (2, 3)),
    **dict.fromkeys(("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"), (3, 4)),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), (3, 4)),
    **dict.fromkeys(("BROADCAST_TO", "FILL", "REVERSE_V2", "GATHER_ND"), (3, 3)),
    **dict.fromkeys(("SELECT", "SELECT_V2", "SPLIT_V", "STRIDED_SLICE"), (2, 2)),
    **dict.fromkeys(("DEPTH_TO_SPACE", "SPACE_TO_DEPTH"), (2, None)),
    "MIRROR_PAD": (2, 3),
    "TILE": (3, 3),
    "TRANSPOSE": (2, 5),
}

# These write their result in any scale.
RESCALING: Versions = {
    **dict.fromkeys(("ADD", "BATCH_MATMUL", "MEAN", "RSQRT", "RELU", "RELU6"), (2, 3)),
    **dict.fromkeys(("EXP", "LOG", "SUM", "SQRT", "DIV"), (2, 2)),
    **dict.fromkeys(("SOFTMAX", "LOGISTIC", "TANH", "ABS"), (2, 3)),
    "L2_NORMALIZATION": (2, None),
    "LEAKY_RELU": (2, 2),
    "HARD_SWISH": (1, None),
    "MUL": (3, 4),
    "SUB": (2, 5),
}

# These take 8-bit weights, with a scale for each output channel.
WEIGHTED: Versions = {
    "CONV_2D": (3, 4),
    "DEPTHWISE_CONV_2D": (3, 5),
    "FULLY_CONNECTED": (6, 7),
    "TRANSPOSE_CONV": (4, 4),
}

# These get their operands as plain 32-bit integers on one scale.
COMPARING = {"EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"}
COMPARING |= {"ARG_MAX", "ARG_MIN"}

# Of `RESCALING`, those whose output has a fixed scale, in 8 bits and in 16.
FIXED_QUANTIZATION = {
    "SOFTMAX": (QuantizationParams(2**-8, -128), QuantizationParams(2**-15)),
    "LOGISTIC": (QuantizationParams(2**-8, -128), QuantizationParams(2**-15)),
    "TANH": (QuantizationParams(2**-7), QuantizationParams(2**-15)),
    "L2_NORMALIZATION": (QuantizationParams(2**-7), QuantizationParams(2**-15)),
}

# Where there is no kernel, these become a table to look up.
LOOKUP_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "SIN": np.sin,
    "COS": np.cos,
    "ELU": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "GELU": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "HARD_SWISH": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}
