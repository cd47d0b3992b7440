import numpy as np
from PIL import Image

COLOURS = np.array([(0, 0, 0), (128, 0, 0), (0, 128, 0)], "uint8")


def save(path, values, palette=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(values)
    if palette is not None:
        image.putpalette(np.asarray(palette, "uint8").tobytes())
    image.save(path)


def blocks(rng, count, size=(24, 32), classes=3):
    """Masks of 4x4 blocks, and grey images in which each class has its own brightness."""
    masks = rng.integers(classes, size=(count, size[0] // 4, size[1] // 4), dtype="uint8")
    masks = masks.repeat(4, 1).repeat(4, 2)
    return 40 + 80 * masks, masks


def write_pairs(root, images, masks, image="images/{}.png", mask="masks/{}.png", palette=None):
    for number, pair in enumerate(zip(images, masks, strict=True), 1):
        save(root / image.format(number), pair[0])
        save(root / mask.format(number), pair[1], palette)
    return root
