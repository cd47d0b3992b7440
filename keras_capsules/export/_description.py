"""What a file tells its reader about classes, pixels and anomalies."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from keras_capsules._common.arguments import number, positive_number, spelled
from keras_capsules._common.export_hooks import output_info
from keras_capsules._common.files import replacing
from keras_capsules._common.labels import checked_names
from keras_capsules.export._tflite.flatbuffer import File, read, write
from keras_capsules.export._tflite.standard_metadata import (
    LABELS_FILE,
    labels_text,
    standard_metadata,
)
from keras_capsules.export._tflite.versions import min_runtime_version

_ENTRY = "keras_capsules"
_ONLY_IF_SET = ("channel_names", "mask_zero", "is_segmenter", "image_size", "mask_values")


@dataclass(frozen=True)
class Description:
    """Stored as JSON in the file's metadata. The model takes `raw * input_scale + input_offset`.

    With `pixel_input`, the file applies that itself, and so stores a scale of 1 and no offset.
    """

    class_names: list[str] | None = None
    input_scale: float | None = None
    input_offset: float = 0.0
    threshold: float | None = None
    pixel_input: bool = False
    channel_names: list[str] | None = None
    mask_zero: bool = False
    is_segmenter: bool = False
    image_size: list[int] | None = None
    mask_values: dict[str, int] | None = None

    @classmethod
    def checked(cls, model: Any, class_names: Any, input_scale: Any, input_offset: Any) -> Self:
        info = output_info(model)
        class_names = info.class_names if class_names is None else class_names
        if class_names is not None:
            class_names = list(checked_names(class_names))
        input_offset = number("input_offset", input_offset, -math.inf)
        if input_scale is not None or input_offset:
            input_scale = positive_number("input_scale", 1 if input_scale is None else input_scale)
        return cls(
            class_names,
            input_scale,
            input_offset,
            info.threshold,
            channel_names=list(info.channel_names) if info.channel_names else None,
            mask_zero=info.mask_zero,
            is_segmenter=info.is_segmenter,
            image_size=list(info.image_size) if info.image_size else None,
            mask_values=dict(info.mask_values) if info.mask_values else None,
        )

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, bytes]) -> Self:
        entries = json.loads(metadata.get(_ENTRY, b"{}"))
        return cls(
            **{each.name: entries[each.name] for each in fields(cls) if each.name in entries}
        )

    def attached_to(self, file: File, model_name: str) -> File:
        """Returns the file with our own metadata, the standard kind, and the runtime it needs."""
        stored = replace(self, input_scale=1.0, input_offset=0.0) if self.pixel_input else self
        scaling = None if stored.input_scale is None else (stored.input_scale, stored.input_offset)
        names = self.class_names or []
        entry = {key: x for key, x in asdict(stored).items() if x or key not in _ONLY_IF_SET}
        metadata = {
            # The converter pads this entry to 16 bytes, so readers expect that.
            "min_runtime_version": min_runtime_version(file.ops).encode().ljust(16, b"\0"),
            "TFLITE_METADATA": standard_metadata(file.graph, model_name, len(names), scaling),
            _ENTRY: json.dumps({"format": 1, **entry}).encode(),
        }
        labels = {LABELS_FILE: labels_text(names)} if names else {}
        return replace(file, metadata=metadata, attachments=labels)

    def check_classes(self, shapes: Iterable[tuple[int, ...]]) -> None:
        """Takes the shapes of the model's outputs."""
        counts = sorted({shape[-1] for shape in shapes if len(shape) > 1})
        if self.class_names is not None and len(self.class_names) not in counts:
            raise ValueError(
                f"{spelled('class_names')} must name each of the model's "
                f"{' or '.join(map(str, counts))} scores. Received: {len(self.class_names)} names."
            )


def store_threshold(path: Path, threshold: float) -> None:
    """Changes the threshold in an anomaly scorer's file, which has no labels attached."""
    file = read(path.read_bytes())
    entry = json.loads(file.metadata[_ENTRY]) | {"threshold": threshold}
    changed = replace(file, metadata={**file.metadata, _ENTRY: json.dumps(entry).encode()})
    with replacing(path) as temporary:
        temporary.write_bytes(write(changed))
