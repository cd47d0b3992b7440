"""Peak memory of streaming a folder, and of a whole run on stored features, at two sizes.

python -m benchmarks.folders
"""

import argparse
import contextlib
import io
import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

SIDE = 64
STAGE_CHANNELS = (64, 192)


def write_images(root: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for row in range(count):
        (folder := root / str(row % 10)).mkdir(exist_ok=True)
        coarse = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype="uint8"))
        coarse.resize((SIDE, SIDE)).save(folder / f"{row}.jpg")


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def table_row(root: str, count: int) -> str:
    import keras_capsules as kc

    data = kc.datasets.load(root)
    streamed = sum(len(x) for x, _ in data.batches(augment=True))
    as_array = count * SIDE * SIDE * 3 * 4 / 1e6
    return f"| {count:,} | {streamed:,} | {as_array:,.0f} | {peak_mb():,.0f} |"


def stored_features_row(root: str, count: int) -> str:
    """Runs `train --task anomaly`, whose features are the largest, on a small random backbone."""
    import keras

    from _keras_capsules_flags import build_parser
    from keras_capsules import cli

    stages = [keras.layers.Conv2D(x, 2, 2, activation="relu") for x in (*STAGE_CHANNELS, 8)]
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        keras.Sequential([keras.Input((None, None, 3)), *stages]).save(f"{out}/backbone.keras")
        flags = ["--task", "anomaly", "--normal", *"012345678", "--epochs", "1"]
        flags += ["--backbone", f"{out}/backbone.keras", "--input-scale", "0.004"]
        flags += ["--data", root, "--image-size", str(SIDE), "--out", f"{out}/run"]
        if cli.run(build_parser().parse_args(["train", *flags])):
            raise RuntimeError("The run failed.")
    as_array = count * (SIDE // 8) ** 2 * sum(STAGE_CHANNELS) * 4 / 1e6
    return f" {as_array:,.0f} | {peak_mb():,.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, nargs="+", default=(2000, 20_000))
    counts = parser.parse_args().images
    print(
        "| Images | Streamed for training | As one array, MB | Peak of streaming, MB "
        "| Features as one array, MB | Peak of a run on them, MB |\n|--:|--:|--:|--:|--:|--:|"
    )
    for count in counts:
        # A new process for each job, so that each peak is its own.
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
        with tempfile.TemporaryDirectory() as root, pool:
            write_images(Path(root), count)
            jobs = [pool.submit(each, root, count) for each in (table_row, stored_features_row)]
            print("".join(each.result() for each in jobs))


if __name__ == "__main__":
    main()
