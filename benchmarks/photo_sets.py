"""Copies public photos into the folders that the results on photos were measured with.

python -m benchmarks.photo_sets flowers600 PATH/TO/flower_photos flowers600
python -m benchmarks.photo_sets flowers1000 PATH/TO/flower_photos flowers1000  # none of the 600
python -m benchmarks.photo_sets tiles PATH/TO/Magnetic-tile-defect-datasets. tiles
"""

import argparse
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

# The shares of the good tiles at which the next part starts, and likewise of those with a defect.
TUNING_START, TEST_START, DEFECT_TEST_START = 0.6, 0.75, 1 / 3


def flowers(source: Path, places: slice) -> Iterator[tuple[Path, str]]:
    for folder in sorted(filter(Path.is_dir, source.iterdir())):
        files = sorted(folder.iterdir())
        for row in np.random.default_rng(0).permutation(len(files))[places]:
            yield files[row], folder.name


def tiles(source: Path) -> Iterator[tuple[Path, str]]:
    """Keeps the exposures of a tile together, and sets aside the tiles that chose the recipe.

    In the order of their serial numbers, a tile's files run from exp1 to exp6.
    """
    rng = np.random.default_rng(0)
    for folder in sorted(source.glob("MT_*")):
        files = sorted(folder.glob("Imgs/*.jpg"), key=lambda each: int(each.stem.split("_")[-1]))
        exposures = np.array([int(each.name[3]) for each in files])
        numbers = np.cumsum([0, *(np.diff(exposures) <= 0)])
        ranks = (rng.permutation(numbers[-1] + 1) / (numbers[-1] + 1))[numbers]
        name = folder.name.removeprefix("MT_")
        starts = (TUNING_START, TEST_START) if name == "Free" else (0, DEFECT_TEST_START)
        for file, part in zip(files, np.searchsorted(starts, ranks, "right"), strict=True):
            if part != 1:
                yield file, f"{'test' if part else 'train'}/{name}"


def main() -> None:
    sets: dict[str, Callable[[Path], Iterator[tuple[Path, str]]]] = {
        "flowers600": partial(flowers, places=slice(120)),
        "flowers1000": partial(flowers, places=slice(120, 320)),
        "tiles": tiles,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=sets)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    for file, folder in sets[arguments.name](arguments.source):
        (arguments.out / folder).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, arguments.out / folder)


if __name__ == "__main__":
    main()
