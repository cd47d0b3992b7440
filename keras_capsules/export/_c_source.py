"""A TFLite file as source code for a microcontroller."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from keras_capsules._common.arguments import invalid, spelled
from keras_capsules._common.files import replacing
from keras_capsules.export._report import ExportError
from keras_capsules.export._runner import TFLiteModel
from keras_capsules.export._targets.micro_ops import obstacles, resolver_method
from keras_capsules.export._tflite.flatbuffer import is_compiled_for_npu, read
from keras_capsules.export._tflite.graph import Op

_BYTES_PER_LINE = 16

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
// Each call gives kTfLiteOk, which is 0, so this header needs no other.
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
        tflite_path: A float32 or int8 file from `to_tflite`, with a fixed batch size, or one
            that it compiled for an Ethos-U.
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
    source = Path(tflite_path).expanduser()
    if source.resolve() == Path(path).expanduser().resolve():
        raise invalid("path", "another file than `tflite_path`", str(path))
    content = source.read_bytes()
    if not is_compiled_for_npu(content):
        # This refuses a file that is incomplete, or no TFLite file at all.
        TFLiteModel(source)
    ops = read(content).ops
    if lacking := obstacles(ops):
        raise ExportError(
            f"TFLite Micro cannot run '{source}', which has {lacking}. Export it with "
            f"{spelled('quantization', 'int8')} and a fixed {spelled('batch_size')}."
        )
    with replacing(path) as temporary:
        temporary.write_bytes(c_header(content, ops, name))
    return sorted(set(map(resolver_method, ops)))


def c_header(content: bytes, ops: Sequence[Op], name: str = "model") -> bytes:
    methods = sorted(set(map(resolver_method, ops)))
    rows = (content[at : at + _BYTES_PER_LINE] for at in range(0, len(content), _BYTES_PER_LINE))
    return _HEADER.format(
        name=name,
        rows="\n".join("  " + " ".join(f"0x{byte:02x}," for byte in row) for row in rows),
        size=len(content),
        count=len(methods),
        calls=" &&\n         ".join(f"resolver.{each}() == 0" for each in methods) or "true",
    ).encode("ascii")
