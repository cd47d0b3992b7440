"""What a file tells its reader about classes, pixels and anomalies."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from keras_capsules._common.arguments import number, positive_number, spelled
from keras_capsules._common.export_hooks import output_info
from keras_capsules._common.labels import checked_names

_ENTRY = "keras_capsules"


@dataclass(frozen=True)
class Description:
    """Stored as JSON in the file's metadata. The model takes `raw * input_scale + input_offset`."""

    class_names: list[str] | None = None
    input_scale: float | None = None
    input_offset: float = 0.0
    threshold: float | None = None

    @classmethod
    def checked(cls, model: Any, class_names: Any, input_scale: Any, input_offset: Any) -> Self:
        info = output_info(model)
        class_names = info.class_names if class_names is None else class_names
        if class_names is not None:
            class_names = list(checked_names(class_names))
        input_offset = number("input_offset", input_offset, -math.inf)
        if input_scale is None and not input_offset:
            return cls(class_names, threshold=info.threshold)
        input_scale = positive_number("input_scale", 1 if input_scale is None else input_scale)
        return cls(class_names, input_scale, input_offset, info.threshold)

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, bytes]) -> Self:
        entries = json.loads(metadata.get(_ENTRY, b"{}"))
        return cls(
            **{each.name: entries[each.name] for each in fields(cls) if each.name in entries}
        )

    def as_metadata(self) -> dict[str, bytes]:
        return {_ENTRY: json.dumps({"format": 1, **asdict(self)}).encode()}

    def check_classes(self, shapes: Iterable[tuple[int, ...]]) -> None:
        """Takes the shapes of the model's outputs."""
        counts = sorted({shape[-1] for shape in shapes if len(shape) > 1})
        if self.class_names is not None and len(self.class_names) not in counts:
            raise ValueError(
                f"{spelled('class_names')} must name each of the model's "
                f"{' or '.join(map(str, counts))} scores. Received: {len(self.class_names)} names."
            )
