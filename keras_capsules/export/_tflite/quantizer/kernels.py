"""What LiteRT's integer kernels can do."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_capsules.export._tflite.graph import QuantizationParams

# These ops keep the order of the values, and change only the shape.
RESHAPING = {"RESHAPE", "SQUEEZE", "EXPAND_DIMS"}

# These only move or select values, so all their tensors share one scale.
SAME_SCALE = RESHAPING | {"SHAPE", "ZEROS_LIKE", "FILL", "BROADCAST_TO", "TILE", "TRANSPOSE"}
SAME_SCALE |= {"SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "UNPACK", "GATHER", "GATHER_ND"}
SAME_SCALE |= {"PAD", "PADV2", "MIRROR_PAD", "PACK", "CONCATENATION", "REVERSE_V2"}
SAME_SCALE |= {"MAXIMUM", "MINIMUM", "REDUCE_MAX", "REDUCE_MIN", "TOPK_V2", "SELECT", "SELECT_V2"}
SAME_SCALE |= {"MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"}
SAME_SCALE |= {"SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH"}

# These write their result in any scale.
RESCALING = {"ADD", "SUB", "MUL", "DIV", "BATCH_MATMUL", "SUM", "MEAN", "SOFTMAX"}
RESCALING |= {"ABS", "EXP", "LOG", "SQRT", "RSQRT"}
RESCALING |= {"RELU", "RELU6", "LEAKY_RELU", "ELU", "HARD_SWISH", "LOGISTIC", "TANH"}

# These take 8-bit weights, with a scale for each output channel.
WEIGHTED = {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"}

INT8_ONLY = {"DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "ELU", "HARD_SWISH"}

# These get their operands as plain 32-bit integers on one scale.
COMPARING = {"EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"}
COMPARING |= {"ARG_MAX", "ARG_MIN"}

# Of `RESCALING`, those whose output has a fixed scale, in 8 bits and in 16.
FIXED_QUANTIZATION = {
    "SOFTMAX": (QuantizationParams(2**-8, -128), QuantizationParams(2**-15)),
    "LOGISTIC": (QuantizationParams(2**-8, -128), QuantizationParams(2**-15)),
    "TANH": (QuantizationParams(2**-7), QuantizationParams(2**-15)),
}

# TFLite Micro's int8 softmax aborts if this many logits are about equal.
MICRO_SOFTMAX_LIMIT = 512

# These have no 16-bit kernel, and become a table to look up.
LOOKUP_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "SIN": np.sin,
    "COS": np.cos,
    "ELU": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "GELU": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "HARD_SWISH": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}

# The bounds of each value of an op's `fusedActivationFunction`.
RELU, RELU_N1_TO_1, RELU6 = 1, 2, 3
ACTIVATIONS = {RELU: (0, np.inf), RELU_N1_TO_1: (-1, 1), RELU6: (0, 6)}
