"""The entry `TFLITE_METADATA`, which Android Studio, MediaPipe and the Task Library read.

It is a flatbuffer of its own. The libraries that write it either pin an old protobuf or do not
import, so its few tables are laid out here. Each is a dict from the position of a field in
TensorFlow's `metadata_schema.fbs` to that field's value.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_capsules.export._tflite.graph import Graph, Value

LABELS_FILE = "labels.txt"

Table = dict[int, Any]

# Members of the schema's enumerations and unions.
_FEATURES, _IMAGE = 1, 2
_COLOR_SPACES = {3: 1, 1: 2}
_NORMALIZATION = 1
_TENSOR_AXIS_LABELS = 2


def standard_metadata(
    graph: Graph, name: str, num_classes: int, scaling: tuple[float, float] | None
) -> bytes:
    """Describes a file's inputs and outputs.

    Args:
        num_classes: Outputs of this many scores refer to the labels.
        scaling: The scale and offset of raw values, which apply to the first input of real numbers.
    """
    import flatbuffers

    scaled = next((x for x in graph.inputs.values() if x.is_float or x.quantization), None)
    inputs = [_input(key, x, scaling if x is scaled else None) for key, x in graph.inputs.items()]
    outputs = [_output(key, x, num_classes) for key, x in graph.outputs.items()]
    model = {0: name, 3: [{2: inputs, 3: outputs}], 7: "1.0.0"}
    builder = flatbuffers.Builder()
    builder.Finish(_packed(builder, model), b"M001")
    return bytes(builder.Output())


def labels_text(class_names: Sequence[str]) -> bytes:
    """Gives each class one line, so a line break inside a name becomes a space."""
    lines = (" ".join(each.splitlines()) for each in class_names)
    return "".join(f"{each}\n" for each in lines).encode(errors="replace")


def _input(name: str, value: Value, scaling: tuple[float, float] | None) -> Table:
    is_image = len(value.shape) == 4 and value.shape[-1] in _COLOR_SPACES
    content = {0: _IMAGE, 1: {0: _COLOR_SPACES[value.shape[-1]]}} if is_image else None
    tensor: Table = {0: name, 3: content or {0: _FEATURES, 1: {}}}
    if scaling is not None:
        # The standard computes (raw - mean) / std.
        scale, offset = scaling
        mean, std = (np.array([each], "float32") for each in (-offset / scale + 0.0, 1 / scale))
        tensor[4] = [{0: _NORMALIZATION, 1: {0: mean, 1: std}}]
    return tensor


def _output(name: str, value: Value, num_classes: int) -> Table:
    tensor: Table = {0: name, 3: {0: _FEATURES, 1: {}}}
    if len(value.shape) > 1 and value.shape[-1] == num_classes:
        tensor[6] = [{0: LABELS_FILE, 2: _TENSOR_AXIS_LABELS}]
    return tensor


def _packed(builder: Any, value: Any) -> int:
    """Writes a string, an array, a list of tables or a table, and returns its offset."""
    if isinstance(value, str):
        return int(builder.CreateString(value))
    if isinstance(value, np.ndarray):
        return int(builder.CreateNumpyVector(value))
    if isinstance(value, list):
        offsets = [_packed(builder, each) for each in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return int(builder.EndVector())
    # All the integers here are members of enumerations, which take one byte.
    parts = {place: _packed(builder, x) for place, x in value.items() if not isinstance(x, int)}
    builder.StartObject(max(value, default=-1) + 1)
    for place, each in value.items():
        if place in parts:
            builder.PrependUOffsetTRelativeSlot(place, parts[place], 0)
        else:
            builder.PrependUint8Slot(place, each, 0)
    return int(builder.EndObject())
