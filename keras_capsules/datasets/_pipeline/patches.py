"""Training batches for segmentation: patches from random places, each moved with its mask."""

from collections.abc import Collection
from typing import Any

import numpy as np

from keras_capsules._common.arguments import invalid
from keras_capsules._common.types import Array
from keras_capsules.datasets._masks.rasters import Raster, Tiles
from keras_capsules.datasets._pipeline.augment import drawn_on_host
from keras_capsules.datasets._pipeline.host_batches import HostBatches


class PatchBatches(HostBatches):
    """Takes `Tiles` of images and masks. An epoch has one patch from an image for each tile."""

    def batch_at(self, epoch: int, step: int) -> tuple[Array, Array]:
        images, masks = self._parts
        rows = self._rows(epoch, *self._limits[step : step + 2])
        rng = np.random.default_rng([self._seed, epoch, step + 1])
        return _patches(images, masks, images.owners(rows), self._changes, rng)


def check_patch_options(changes: Collection[str], *, balance: bool) -> None:
    if "resize_filter" in changes:
        raise invalid("augment", "other changes than 'resize_filter' for masks", list(changes))
    if balance:
        raise invalid("balance", "left out for masks", balance, "Weight the classes in the loss.")


def _patches(
    images: Tiles, masks: Tiles, owners: Array, changes: Collection[str], rng: np.random.Generator
) -> tuple[Array, Array]:
    shape = (len(owners), *images.shape[1:])
    matrices, relit = drawn_on_host(changes, shape, rng)
    x, y = np.empty(shape, "float32"), np.empty(shape[:3], "float32")
    for at, (owner, matrix) in enumerate(zip(owners, matrices, strict=True)):
        image, mask = images.whole[owner], masks.whole[owner]
        # Clipping a wider range shows the borders about as often as the middle.
        room, reach = np.subtract(image.shape[:2], shape[1:3]).clip(0), np.divide(shape[1:3], 2)
        matrix[:, 2] += rng.uniform(-reach, room + reach).clip(0, room).round()[::-1]
        x[at] = _warped(image, matrix, shape[1:3], "BILINEAR", images.filler)
        y[at] = _warped(mask, matrix, shape[1:3], "NEAREST", masks.filler)[..., 0]
    return relit(x), y


def _warped(raster: Raster, matrix: Array, size: Any, resampling: str, filler: int) -> Array:
    """`matrix` takes (x, y, 1) of the patch to (x, y) of the raster, of which it reads little."""
    from PIL import Image

    corners = matrix @ [[0, size[1], 0, size[1]], [0, 0, size[0], size[0]], [1, 1, 1, 1]]
    last = np.subtract(raster.shape[1::-1], 1)
    left, top = (corners.min(1).astype(int) - 2).clip(0, last)
    right, bottom = (corners.max(1).astype(int) + 2).clip((left, top), last) + 1
    part = np.atleast_3d(raster[top:bottom, left:right]).astype("float32")
    # To Pillow, a pixel's centre lies at a half.
    offsets = matrix[:, 2] - (left, top) + 0.5 - matrix[:, :2].sum(1) / 2
    affine = np.column_stack([matrix[:, :2], offsets]).ravel().tolist()
    planes = (
        Image.fromarray(each).transform(
            size[::-1], Image.Transform.AFFINE, affine, Image.Resampling[resampling], 1, filler
        )
        for each in np.moveaxis(part, -1, 0)
    )
    return np.stack([np.asarray(each) for each in planes], -1)
