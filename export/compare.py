"""Exports a classifier in every mode, and prints each file's size, agreement, accuracy and latency.

python export/compare.py runs/1/model.keras --data digits
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

MODES: dict[str, dict[str, Any]] = {
    "float32": {},
    **{mode: {"quantization": mode} for mode in ("float16", "dynamic_range", "int8", "int16x8")},
    "int8, float routing": {"quantization": "int8", "float_routing": True},
}


def compare(model_path: Path, data_name: str, count: int, folder: Path) -> None:
    # Imported late, so that --help answers at once.
    import numpy as np

    import keras_capsules as kc
    from keras_capsules._common.saving import load_model
    from keras_capsules.cli._data import calibration_sample

    model, data = load_model(model_path), kc.datasets.load(data_name)
    x, y = data.x_test[:count], data.y_test[:count]
    calibration = data.x_train[calibration_sample(len(data.x_train))]
    scores = model.predict(x, verbose=0)
    if np.shape(scores) != (len(x), data.num_classes):
        raise ValueError(f"The model must give {data.num_classes} scores for each image of --data.")
    expected = scores.argmax(-1)
    print(f"{'Mode':20}{'Bytes':>12}{'Agreement':>11}{'Accuracy':>10}{'Latency':>13}")
    print(f"{'Keras':43}{np.mean(expected == y):10.2%}")
    for name, options in MODES.items():
        try:
            report = kc.export.to_tflite(
                model,
                folder / "model.tflite",
                calibration_data=calibration,
                min_agreement=0,
                **options,
            )
        except kc.export.ExportError as error:
            print(f"{name:20}refused: {error}")
            continue
        runner = kc.export.TFLiteModel(report.path)
        classes = runner.predict(x).argmax(-1)
        print(
            f"{name:20}{report.size_bytes:12,}{np.mean(classes == expected):11.2%}"
            f"{np.mean(classes == y):10.2%}{runner.latency(x, seconds=0.5) * 1000:10.3f} ms"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="a .keras file")
    parser.add_argument("--data", required=True, metavar="NAME_OR_PATH", help="as for training")
    parser.add_argument("--samples", type=int, default=2000, help="test images to compare on")
    arguments = parser.parse_args()
    if arguments.samples < 1:
        parser.error(f"--samples must be at least 1, not {arguments.samples}")
    try:
        with tempfile.TemporaryDirectory() as folder:
            compare(arguments.model, arguments.data, arguments.samples, Path(folder))
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")


if __name__ == "__main__":
    main()
