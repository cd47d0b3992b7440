"""Converts a saved Keras model to a verified TFLite file.

python export/convert.py model.keras model.tflite --quantization int8 --data mnist
"""

import argparse
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", type=Path, help="a .keras file")
parser.add_argument("output", type=Path, help="the .tflite file to write")
parser.add_argument("--quantization", choices=["float16", "dynamic_range", "int8", "int16x8"])
parser.add_argument(
    "--data",
    metavar="NAME_OR_PATH",
    help="images to calibrate and verify on; the integer modes need them",
)


def main() -> None:
    arguments = parser.parse_args()
    if arguments.quantization in ("int8", "int16x8") and not arguments.data:
        parser.error(f"--quantization {arguments.quantization} needs --data")
    if arguments.output.resolve() == arguments.model.resolve():
        parser.error("the output would replace the model; give it another name")

    # Imported late, so that --help answers at once.
    import keras
    import numpy as np

    import keras_capsules as kc

    try:
        model = keras.saving.load_model(arguments.model, compile=False)
        data = kc.datasets.load(arguments.data) if arguments.data else None
        report = kc.export.to_tflite(
            model,
            arguments.output,
            quantization=arguments.quantization,
            calibration_data=data and np.random.default_rng(0).choice(data.x_train, 200),
            verification_data=data and data.x_test[:2000],
        )
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")
    print(report)


if __name__ == "__main__":
    main()
