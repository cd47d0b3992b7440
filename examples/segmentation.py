"""A class for each pixel: training on patches, and segmenting whole images with an int8 file.

python examples/segmentation.py
python examples/segmentation.py --data PATH/TO/images_and_masks
"""

import argparse
import json
import os
from pathlib import Path

# Without oneDNN, TensorFlow's convolutions are several times slower on a CPU.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

import keras
import numpy as np
from PIL import Image, ImageDraw

import keras_capsules as kc

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--data", type=Path, metavar="DIR", help="(default: generated shapes)")
parser.add_argument("--out", type=Path, default=Path("runs/segmentation"), metavar="DIR")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quick", action="store_true", help="fewer steps, for a minute")
kc.distribute.add_flags(parser)
arguments = parser.parse_args()
strategy = kc.distribute.get_strategy(arguments.strategy)
out = kc.distribute.output_folder(strategy, arguments.out)
keras.config.set_dtype_policy(arguments.precision)
keras.utils.set_random_seed(arguments.seed)


def write_shapes(folder: Path) -> Path:
    """Triangles and squares share their colours, so only an outline tells them apart."""
    rng = np.random.default_rng(arguments.seed)
    folder.mkdir(exist_ok=True)
    for number in range(100):
        image = Image.fromarray(rng.integers(90, size=(90, 140, 3), dtype="uint8"))
        mask = Image.new("L", image.size)
        for label in rng.integers(1, 3, 8).tolist():
            circle = (*rng.integers(image.size).tolist(), int(rng.integers(9, 16)))
            angle, colour = rng.uniform(0, 360), tuple(rng.integers(110, 256, 3).tolist())
            for picture, fill in ((image, colour), (mask, label)):
                ImageDraw.Draw(picture).regular_polygon(circle, label + 2, angle, fill)
        image.save(folder / f"{number}.png")
        mask.save(folder / f"{number}_mask.png")
    return folder


if arguments.data:
    data = kc.datasets.load_masks(arguments.data, seed=arguments.seed)
else:
    classes = {0: "background", 1: "triangle", 2: "square"}
    folder = write_shapes(out / "shapes")
    data = kc.datasets.load_masks(folder, classes=classes, patch_size=64, seed=arguments.seed)

# The model's input shape is that of a patch. Pixels without a label add nothing to its loss.
with strategy.scope():
    model = kc.models.capsule_segmenter(
        data.input_shape, data.num_classes, filters=8, ignore_class=data.ignore_class
    )
model.class_names = data.class_names

# Each batch has patches from new places, and every change moves a patch and its mask together.
changes = ("rotate", "zoom", "flip")
batches = data.batches(batch_size=8, augment=changes, drop_remainder=True, seed=arguments.seed)
epochs = max(1, (400 if arguments.quick else 1500) // len(batches))
rate = keras.optimizers.schedules.CosineDecay(0.02, epochs * len(batches))
with strategy.scope():
    dice = kc.metrics.Dice(data.num_classes, ignore_class=data.ignore_class)
    model.compile(kc.optimizers.ConvMuon(rate, weight_decay=0.1), metrics=[dice])
model.fit(batches, epochs=epochs, shuffle=False, verbose=2)
model = kc.distribute.local_copy(model)
model.save(out / "model.keras")

report = kc.export.to_tflite(
    model,
    out / "model.tflite",
    quantization="int8",
    calibration_data=data.x_train[:: max(1, len(data.x_train) // 50)],
)

# The file takes one patch, so `predict_mask` covers a whole image with overlapping tiles.
file = kc.export.TFLiteModel(report.path)
images, masks = data.x_test.whole, data.y_test.whole
predicted = [kc.models.predict_mask(file, image) for image in images]
dice = kc.metrics.Dice(data.num_classes, ignore_class=data.ignore_class)
for mask, answer in zip(masks, predicted, strict=True):
    dice.update_state(np.asarray(mask)[None], np.eye(data.num_classes)[answer][None])

figure = kc.plots.overlays(images[:3], masks[:3], predicted[:3], class_names=data.class_names)
figure.savefig(out / "overlays.png")
results = {"int8_test_dice": float(dice.result()), "tflite_agreement": report.agreement}
(out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
print(results)
