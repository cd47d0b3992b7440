"""A TFLite file as source code for a microcontroller."""

import os
import re
from pathlib import Path

from keras_capsules._common.arguments import invalid, spelled
from keras_capsules._common.files import replacing
from keras_capsules.export._report import ExportError
from keras_capsules.export._runner import TFLiteModel
from keras_capsules.export._tflite.flatbuffer import read
from keras_capsules.export._tflite.graph import Op

_BYTES_PER_LINE = 16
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
# TFLite Micro's int8 softmax aborts if this many logits are about equal.
_MAX_SOFTMAX_LENGTH = 512
_FLOAT_ONLY = {"LOG", "SQRT", "EXP"}

_HEADER = """\
// A TFLite model, and the ops that it needs. Written by keras_capsules.
#pragma once

#ifdef __cplusplus
alignas(16)
#else
_Alignas(16)
#endif
static const unsigned char {name}_data[] = {{
{rows}
}};
static const unsigned int {name}_size = {size};

#ifdef __cplusplus
constexpr unsigned int {name}_op_count = {count};

// Takes a tflite::MicroMutableOpResolver<{name}_op_count>. Returns whether all went well.
template <typename Resolver>
bool {name}_register_ops(Resolver& resolver) {{
  return {calls};
}}
#endif
"""


def to_c_header(
    tflite_path: str | os.PathLike[str], path: str | os.PathLike[str], *, name: str = "model"
) -> list[str]:
    """Writes a file as a C array, with a C++ function that registers its ops in TFLite Micro.

    Args:
        tflite_path: A float32 or int8 file from `to_tflite`, with a fixed batch size.
        path: The header to write.
        name: Starts each identifier: `model_data`, `model_size`, `model_op_count` and
            `model_register_ops`.

    Returns:
        The methods of `MicroMutableOpResolver` that the function calls.

    Raises:
        ExportError: The file needs something that TFLite Micro lacks.

    Example:
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        >>> kc.export.to_c_header(kc.export.to_tflite(model, "model.tflite").path, "model.h")
        ['AddFullyConnected']
    """
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name)):
        raise invalid("name", "a C identifier: a letter, then letters, digits and _", name)
    source = TFLiteModel(tflite_path).path
    if source.resolve() == Path(path).expanduser().resolve():
        raise invalid("path", "another file than `tflite_path`", str(path))
    content = source.read_bytes()
    ops = read(content).ops
    if obstacles := sorted({each for op in ops if (each := _obstacle(op))}):
        raise ExportError(
            f"TFLite Micro cannot run '{source}', which has {', '.join(obstacles)}. Export it in "
            f"float32, or in int8 if it uses dynamic routing, with a fixed {spelled('batch_size')}."
        )
    methods = sorted({_METHODS[op.name.replace("_", "")] for op in ops})
    rows = (content[at : at + _BYTES_PER_LINE] for at in range(0, len(content), _BYTES_PER_LINE))
    text = _HEADER.format(
        name=name,
        rows="\n".join("  " + " ".join(f"0x{byte:02x}," for byte in row) for row in rows),
        size=len(content),
        count=len(methods),
        calls=" &&\n         ".join(f"resolver.{each}() == kTfLiteOk" for each in methods)
        or "true",
    )
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="ascii")
    return methods


def _obstacle(op: Op) -> str | None:
    dtypes = {each.dtype for each in op.tensors}
    if op.name.replace("_", "") not in _METHODS:
        return f"the op {op.name}"
    if any(-1 in each.shape for each in op.tensors):
        return "a dynamic batch"
    # A long int8 softmax has an int16 output, which the next op converts back to int8.
    is_fine_softmax = op.name in ("SOFTMAX", "QUANTIZE") and dtypes == {"int8", "int16"}
    if (foreign := dtypes & {"int16", "uint8"}) and not is_fine_softmax:
        return f"{min(foreign)} tensors"
    if op.name == "SOFTMAX" and "int8" in dtypes and op.inputs[0].shape[-1] >= _MAX_SOFTMAX_LENGTH:
        return f"an int8 SOFTMAX over {_MAX_SOFTMAX_LENGTH} values or more"
    if "float16" in dtypes:
        return "float16 weights"
    if {"float32", "int8"} <= dtypes and not op.name.endswith("QUANTIZE"):
        return "int8 weights on float activations"
    return f"an integer {op.name}" if op.name in _FLOAT_ONLY and not op.touches_float else None
