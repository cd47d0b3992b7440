"""The Dice of DRIVE's second observer, and the peak memory of segmenting ever larger photos.

python -m benchmarks.retinas runs/drive/model.tflite --data DRIVE
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.metrics import f1_score

# A photo is repeated so many times down and across.
REPEATS = ((1, 1), (2, 5), (10, 10))


def vessels(folder: Path) -> np.ndarray:
    masks = [np.array(Image.open(each).convert("L")) for each in sorted(folder.iterdir())]
    return np.ravel(masks) > 127


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a segmenter's run folder or file")
    parser.add_argument("--data", type=Path, required=True, metavar="DRIVE")
    arguments = parser.parse_args()
    test = arguments.data / "test"
    # Over all pixels, Dice is the F1 score.
    dice = f1_score(vessels(test / "1st_manual"), vessels(test / "2nd_manual"))
    print(f"Dice of the second observer: {dice:.3f}")

    photo = np.array(Image.open(min((test / "images").iterdir())).convert("RGB"))
    for down, across in REPEATS:
        with tempfile.TemporaryDirectory() as folder:
            Image.fromarray(np.tile(photo, (down, across, 1))).save(f"{folder}/photo.png")
            command = [sys.executable, "-m", "keras_capsules", "predict", arguments.model]
            command += [f"{folder}/photo.png", "--out", f"{folder}/masks"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        # This is the highest peak of any child so far, so the photos go from small to large.
        peak_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3
        print(f"Peak of predict, {down * across} times the pixels: {peak_mb:,.0f} MB")


if __name__ == "__main__":
    main()
