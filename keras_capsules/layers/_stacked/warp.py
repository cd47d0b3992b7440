"""Drawing small templates into an image, under affine poses."""

import numpy as np
from keras import ops

from keras_capsules._common.types import Array, Tensor
from keras_capsules.layers._stacked.affine import invert

# Two rings of zeros make the outermost cells constant, so points outside the template need no mask.
_BORDER = 2


def pixel_positions(height: int, width: int) -> Array:
    """Returns `(x, y, 1)` as `(3, pixels)`, from -1 to 1 between the corner pixels' centres."""
    x, y = np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height))
    return np.stack([x.ravel(), y.ravel(), np.ones(x.size)])


def warp(templates: Tensor, poses: Tensor, positions: Tensor) -> list[Tensor]:
    """Samples templates bilinearly, with zeros outside them.

    Args:
        templates: `(parts, height, width, channels)`, shared by the whole batch.
        poses: `(batch, parts, 6)`. Each takes its template's points to the image's.
        positions: `(3, pixels)`, from `pixel_positions`.

    Returns:
        For each channel, `(parts, batch, pixels)`.
    """
    parts, height, width, channels = templates.shape
    to_template = ops.split(invert(ops.swapaxes(poses, 0, 1)), 2, -1)
    column, right = _cell_and_fraction(to_template[0], positions, width)
    row, down = _cell_and_fraction(to_template[1], positions, height)

    rows, columns = height + 2 * _BORDER - 1, width + 2 * _BORDER - 1
    first_cells = ops.array(np.arange(parts)[:, None, None] * (rows * columns), "int32")
    cells = ops.cast(row * float(columns) + column, "int32") + first_cells
    # One gather fetches a pixel's four bilinear coefficients, so the gradient is one scatter.
    found = ops.take(_cell_polynomials(templates), ops.reshape(cells, (-1,)), axis=0)
    terms = ops.unstack(
        ops.reshape(ops.transpose(found), (4 * channels, parts, -1, cells.shape[2]))
    )
    return [
        level + by_column * right + (by_row + by_both * right) * down
        for level, by_column, by_row, by_both in (terms[each::channels] for each in range(channels))
    ]


def _cell_and_fraction(line: Tensor, positions: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Applies one row of each map, and splits the result at the padded template's pixels."""
    half = (size - 1) / 2
    in_pixels = line * half + ops.convert_to_tensor([0, 0, half + _BORDER], line.dtype)
    places = ops.matmul(ops.reshape(in_pixels, (-1, 3)), positions)
    places = ops.reshape(places, (line.shape[0], -1, positions.shape[1]))
    cells = ops.floor(ops.stop_gradient(places))
    return ops.clip(cells, 0, size + 2 * _BORDER - 2), places - cells


def _cell_polynomials(templates: Tensor) -> Tensor:
    """Returns the coefficients of 1, x, y and xy between each four pixels, a row for each cell."""
    padded = ops.pad(templates, [(0, 0), (_BORDER, _BORDER), (_BORDER, _BORDER), (0, 0)])
    along = ops.concatenate([padded[:, :, :-1], padded[:, :, 1:] - padded[:, :, :-1]], -1)
    both = ops.concatenate([along[:, :-1], along[:, 1:] - along[:, :-1]], -1)
    return ops.reshape(both, (-1, both.shape[-1]))
