"""Small folders of image files."""

import struct
import zlib

import numpy as np
from PIL import Image


def smooth_images(count, size=(12, 16), channels=3):
    """Ramps in 0..255, which survive scaling and lossy formats, and are alike under no turn."""
    rng = np.random.default_rng(0)
    down, across = np.meshgrid(*(np.linspace(0, 1, side) for side in size), indexing="ij")
    base, first, second = rng.uniform(20, 80, (3, count, 1, 1, channels))
    return (base + first * down[..., None] + second * across[..., None]).astype("uint8")


def save_png(image, path):
    image.save(path.with_suffix(".png"))


def write_classes(root, images, names=("cat", "dog"), save=save_png):
    """Deals the images out to the class folders in turn. A file is named for its row."""
    for row, pixels in enumerate(images):
        folder = root / names[row % len(names)]
        folder.mkdir(parents=True, exist_ok=True)
        save(Image.fromarray(pixels.squeeze()), folder / f"{row:05}")
    return root


def write_tiff(path, raw, shape, bits, tags=None, order="<"):
    """Writes an uncompressed TIFF by hand, since Pillow cannot write these kinds."""
    height, width, samples = shape
    fields = {256: width, 257: height, 258: bits, 259: 1, 262: 1 if samples == 1 else 2, 273: 8}
    fields |= {277: samples, 278: height, 279: len(raw), **(tags or {})}
    entries = [struct.pack(f"{order}HHIHH", tag, 3, 1, fields[tag], 0) for tag in sorted(fields)]
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(raw))
    count = struct.pack(f"{order}H", len(entries))
    path.write_bytes(start + raw + count + b"".join(entries) + bytes(4))


def png_bytes(width, height, depth, colour_type, rows=b""):
    def chunk(content):
        size, check = (struct.pack(">I", x) for x in (len(content) - 4, zlib.crc32(content)))
        return size + content + check

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    data = b"IDAT" + (zlib.compress(rows) if rows else b"")
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(data) + chunk(b"IEND")
