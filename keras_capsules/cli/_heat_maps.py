"""The pictures of `predict --heat-maps`."""

from pathlib import Path

from keras_capsules import plots
from keras_capsules._common.files import local_path, replacing, unused_path
from keras_capsules._common.types import Array
from keras_capsules.cli._saved import SavedModel


class HeatMapWriter:
    """Writes one PNG for each image, under a name that replaces no file."""

    def __init__(self, folder: Path, model: SavedModel) -> None:
        if getattr(model.model, "method", None) != "heat_map":
            raise ValueError(
                "--heat-maps needs the folder or the .keras file of a run with --task anomaly. "
                f"Received: '{model.path}'."
            )
        self._folder, self._model = local_path("--heat-maps", folder), model

    def write(self, name: str, image: Array) -> Path:
        given = Path(name)
        # An array's images are named like parts.npy[3].
        stem = given.name if name.endswith("]") else given.stem
        path = unused_path(self._folder, stem, ".png")
        with replacing(path) as temporary:
            figure = plots.heat_maps(self._model.model, self._model.scaled(image[None]))
            figure.savefig(temporary, dpi=200)
        return path
