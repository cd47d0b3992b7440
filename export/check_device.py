"""Checks that a device gives the outputs that this computer does. Needs what infer.py needs.

    python export/check_device.py prepare model.tflite first.png second.jpg
    python export/check_device.py run model.tflite
    python export/check_device.py compare model.tflite

`prepare` writes the images to inputs.bin, as the file's input tensor holds them. On a Linux board,
`run` turns that into outputs.bin, and on a microcontroller cortex_m/main.cc does. Back here,
`compare` ends with status 1 if those outputs are too far from this computer's.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from infer import Classifier

INPUTS, OUTPUTS = Path("inputs.bin"), Path("outputs.bin")


def read_tensors(path: Path, details: dict[str, Any]) -> Any:
    values = np.fromfile(path, details["dtype"])
    if not values.size or values.size % details["shape"].prod():
        raise ValueError(
            f"'{path}' must hold whole tensors of shape {details['shape'].tolist()}. Received: "
            f"{values.size} values. Is it for another model?"
        )
    return values.reshape(-1, *details["shape"])


def outputs_here(classifier: Classifier) -> Any:
    return np.stack([classifier.output_for(x) for x in read_tensors(INPUTS, classifier.input)])


def compare(classifier: Classifier, tolerance: float) -> bool:
    here, there = outputs_here(classifier), read_tensors(OUTPUTS, classifier.output)
    if len(here) != len(there):
        raise ValueError(f"'{INPUTS}' has {len(here)} samples, and '{OUTPUTS}' has {len(there)}.")
    differences = np.abs(classifier.as_scores(here) - classifier.as_scores(there))
    print(f"{(here.argmax(-1) == there.argmax(-1))[:, 0].sum()} of {len(here)} top classes agree")
    print(
        f"{(here == there).mean():.1%} of scores are equal. They differ by "
        f"{differences.mean():.2g} on average, and by {differences.max():.2g} at most."
    )
    return bool(differences.mean() <= tolerance)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("step", choices=["prepare", "run", "compare"])
    parser.add_argument("model", type=Path, help="a .tflite file")
    parser.add_argument("images", type=Path, nargs="*", help="for prepare")
    parser.add_argument("--input-scale", type=float, help="for 0..255, if the file names none")
    parser.add_argument("--tolerance", type=float, default=0.02, help="for the mean difference")
    arguments = parser.parse_args()
    if bool(arguments.images) != (arguments.step == "prepare"):
        parser.error("prepare takes images, and the other steps take none")
    try:
        classifier = Classifier(arguments.model, arguments.input_scale)
        if arguments.step == "prepare":
            np.stack([classifier.input_for(each) for each in arguments.images]).tofile(INPUTS)
        elif arguments.step == "run":
            outputs_here(classifier).tofile(OUTPUTS)
        elif not compare(classifier, arguments.tolerance):
            parser.exit(1, f"That is more than the tolerance, {arguments.tolerance}.\n")
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")


if __name__ == "__main__":
    main()
