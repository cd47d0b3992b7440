"""Peak memory of streaming a folder, at two sizes.

python -m benchmarks.folders
"""

import argparse
import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

MATRIX_SIDE = 64


def write_images(root: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for row in range(count):
        (folder := root / str(row % 10)).mkdir(exist_ok=True)
        coarse = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype="uint8"))
        coarse.resize((MATRIX_SIDE, MATRIX_SIDE)).save(folder / f"{row}.jpg")


def table_row(root: str, count: int) -> str:
    import keras_capsules as kc

    data = kc.datasets.load(root)
    streamed = sum(len(x) for x, _ in data.batches(augment=True))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    as_array = count * MATRIX_SIDE * MATRIX_SIDE * 3 * 4 / 1e6
    return f"| {count:,} | {streamed:,} | {as_array:,.0f} | {peak:,.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, nargs="+", default=(2000, 20_000))
    counts = parser.parse_args().images
    print("| Images | Streamed for training | As one array, MB | Peak of the process, MB |")
    print("|--:|--:|--:|--:|")
    for count in counts:
        # A new process, so that each peak is its own.
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as root, pool:
            write_images(Path(root), count)
            print(pool.submit(table_row, root, count).result())


if __name__ == "__main__":
    main()
