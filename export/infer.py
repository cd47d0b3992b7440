"""Classifies image files with an exported model. Needs LiteRT, NumPy and Pillow alone.

python export/infer.py model.tflite first.png second.jpg
"""

import argparse
import contextlib
import json
import re
import struct
import sys
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

BILINEAR = Image.Resampling.BILINEAR
LUMA = np.array([[0.299], [0.587], [0.114]])
# The numbers of TIFF and EXIF tags.
BITS, PHOTOMETRIC, ORIENTATION, PLANAR, SIGNED = 258, 262, 274, 284, 339
# For each EXIF orientation, the member of `Image.Transpose` that undoes it.
TURNS = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}


class Classifier:
    def __init__(self, path: Path, input_scale: float | None = None) -> None:
        content = path.read_bytes()
        try:
            self.run = Interpreter(model_content=content).get_signature_runner()
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"'{path}' is not a complete TFLite file: {error}") from error
        inputs, outputs = self.run.get_input_details(), self.run.get_output_details()
        takes, gives = ([x["shape"].tolist() for x in side.values()] for side in (inputs, outputs))
        ranks = [len(each) for each in takes + gives]
        if ranks != [4, 2] or takes[0][3] not in (1, 3, 4) or gives[0][1] < 2:
            raise ValueError(
                f"'{path}' must turn an image into two or more scores, not {takes} into {gives}."
            )
        ((self.input_name, self.input),) = inputs.items()
        (self.output,) = outputs.values()
        self.path, self.description = path, read_description(content)
        if input_scale is not None and self.description.get("pixel_input"):
            raise ValueError(f"'{path}' scales its pixels itself. Leave out --input-scale.")
        self.description["input_scale"] = input_scale or self.description["input_scale"]

    def scores(self, path: Path) -> Any:
        return self.as_scores(self.output_for(self.input_for(path)))[0]

    def input_for(self, path: Path) -> Any:
        """Returns an image as the input tensor holds it."""
        if self.description["input_scale"] is None:
            raise ValueError(
                f"'{self.path}' does not say how to scale pixels. Export it with `input_scale`, "
                "or pass --input-scale: 0.003922 for a model of pixels in 0..1."
            )
        x = self.pixels(path) * self.description["input_scale"] + self.description["input_offset"]
        scale, zero_point = self.input["quantization"]
        if scale:
            limits = np.iinfo(self.input["dtype"])
            x = np.clip(np.round(x / scale) + zero_point, limits.min, limits.max)
        return np.broadcast_to(x, self.input["shape"]).astype(self.input["dtype"])

    def output_for(self, batch: Any) -> Any:
        (output,) = self.run(**{self.input_name: batch}).values()
        return output

    def as_scores(self, output: Any) -> Any:
        scale, zero_point = self.output["quantization"]
        return (output.astype("float32") - zero_point) * (scale or 1)

    def pixels(self, path: Path) -> Any:
        _, height, width, channels = self.input["shape"]
        return read_pixels(path, (int(width), int(height)), channels)


def read_pixels(path: Path, size: tuple[int, int], channels: int) -> Any:
    """Returns values in 0..255, exactly as `keras_capsules.datasets` prepares them for training."""
    with path.open("rb") as file, Image.open(file) as opened:
        image: Any = opened
        tags = getattr(image, "tag_v2", {})
        bits = tags.get(BITS, (1,))
        is_planar = tags.get(PLANAR) == 2 and len(image.getbands()) > 1 and bits[0] > 8
        if is_planar or (tags.get(SIGNED, (1,))[0], bits[0]) == (2, 8):
            raise ValueError(f"'{path}' is a kind of TIFF that Pillow misreads. Convert it.")
        image.draft(None, (4 * max(size),) * 2)
        if image.mode.startswith(("I", "F")):
            planes = [255 * grey_values(image, path)] * 3
        elif re.fullmatch("RGB[AX]?;16[BLN]", byte_layout(image)) and channels < 4:
            planes = list(np.moveaxis(255 * colour_values(image, path), 2, 0))
        else:
            image = upright(image).convert("RGBA")
            if channels < 4:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
            planes = list(np.moveaxis(np.asarray(image.resize(size, BILINEAR)), 2, 0))
    planes = [np.asarray(Image.fromarray(each).resize(size, BILINEAR)) for each in planes]
    pixels = np.stack([*planes, np.full(size[::-1], 255.0)], -1)
    return pixels[..., :3] @ LUMA if channels == 1 else pixels[..., :channels]


def upright(image: Any) -> Any:
    """Pillow has already turned a TIFF."""
    with contextlib.suppress(SyntaxError, ValueError, struct.error):
        if image.format != "TIFF" and (turn := image.getexif().get(ORIENTATION)) in TURNS:
            return image.transpose(TURNS[turn])
    return image


def grey_values(image: Any, path: Path) -> Any:
    """Reads more than 8 bits, as 0..1."""
    tags, raw = getattr(image, "tag_v2", {}), np.asarray(upright(image), "float32")
    values = raw / (1 if image.mode == "F" else 4095 if tags.get(BITS) == (12,) else 65535)
    if not 0 <= values.min() <= values.max() <= 1:
        raise ValueError(f"'{path}' must hold floats in 0..1, or integers in 0..65535.")
    values[raw == image.info.get("transparency", -1)] = 1
    return 1 - values if tags.get(PHOTOMETRIC) == 0 else values


def byte_layout(image: Any) -> str:
    arguments = image.tile[0].args if image.format in ("PNG", "TIFF") else ""
    return str(arguments if isinstance(arguments, str) else arguments[0])


def colour_values(image: Any, path: Path) -> Any:
    """Reads 16-bit colour, as 0..1. Pillow keeps one byte of each value, so this reads twice."""
    layout = byte_layout(image)
    is_little = layout[-1] == "L" or (layout[-1] == "N" and sys.byteorder == "little")
    other = layout[:-1] + "LB"[is_little]
    with path.open("rb") as file, Image.open(file) as opened:
        low: Any = opened
        low.tile = [
            tile._replace(args=other if low.format == "PNG" else (other, *tile.args[1:]))
            for tile in low.tile
        ]
        values = (np.asarray(upright(image), "float32") * 256 + np.asarray(upright(low))) / 65535
    return 1 - (1 - values[..., :3]) * (values[..., 3:] if image.mode == "RGBA" else 1)


def read_description(content: bytes) -> dict[str, Any]:
    """Returns the class names and input scaling that the exporter stored."""
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    for entry in model.metadata or []:
        if entry.name == b"keras_capsules":
            return dict(json.loads(bytes(model.buffers[entry.buffer].data)))
    return {"class_names": None, "input_scale": None, "input_offset": 0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="a .tflite file")
    parser.add_argument("images", type=Path, nargs="+")
    parser.add_argument("--input-scale", type=float, help="for 0..255, if the file names none")
    arguments = parser.parse_args()
    try:
        classifier = Classifier(arguments.model, arguments.input_scale)
        for path in arguments.images:
            scores = classifier.scores(path)
            names = classifier.description["class_names"] or range(len(scores))
            print(f"{path}\t{names[scores.argmax()]}\t{scores.max():.2f}")
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")


if __name__ == "__main__":
    main()
