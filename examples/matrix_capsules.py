"""Matrix capsules with EM routing (Hinton, Sabour and Frosst, 2018), and what iterations buy.

python examples/matrix_capsules.py --data mnist
python examples/matrix_capsules.py --data mnist --iterations 1 2 3 --epochs 1
"""

import argparse
import json
import time
from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure

import keras_capsules as kc

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--data", metavar="NAME_OR_PATH", help="default: mnist")
parser.add_argument("--iterations", type=int, nargs="+", default=[2], help="one model for each")
parser.add_argument("--damping", type=float, default=0.0)
parser.add_argument("--prior-mass", type=float, default=0.0)
parser.add_argument("--epochs", type=int, default=6)
parser.add_argument("--out", type=Path, default=Path("runs/matrix_capsules"), metavar="DIR")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quick", action="store_true", help="one layer less, on the embedded digits")
kc.distribute.add_flags(parser)
arguments = parser.parse_args()
strategy = kc.distribute.get_strategy(arguments.strategy)
out = kc.distribute.output_folder(strategy, arguments.out)
keras.config.set_dtype_policy(arguments.precision)

data = kc.datasets.load(arguments.data or ("digits" if arguments.quick else "mnist"))
x_train, y_train = data.x_train, data.y_train
if arguments.quick:
    x_train, y_train = x_train[:1500], y_train[:1500]

# Two layers of windows at the paper's strides need 17x17 pixels.
is_tiny = min(data.input_shape[:2]) < 17
figure = Figure(figsize=(11, 3.2 * len(arguments.iterations)), layout="constrained")
rows = figure.subplots(len(arguments.iterations), 3, squeeze=False, width_ratios=[1, 2, 2])
runs = {}

for iterations, (picture, votes, scores) in zip(arguments.iterations, rows, strict=True):
    keras.utils.set_random_seed(arguments.seed)
    # With no sizes given, this is the paper's network, which is far slower on a CPU.
    with strategy.scope():
        model = kc.models.matrix_capsnet(
            data.input_shape,
            data.num_classes,
            routing=kc.routing.EMRouting(
                iterations, damping=arguments.damping, prior_mass=arguments.prior_mass
            ),
            primary_capsules=8,
            conv_capsules=(8,) if is_tiny or arguments.quick else (8, 8),
            stem_strides=1 if is_tiny else 2,
            stem_padding="same" if is_tiny else "valid",
            primary_bias=True,
            normalize_input=True,
        )

    # Each pass of routing makes gradients noisier: clip them, and let the rate decay to nothing.
    rate = 0.02 if iterations < 3 else 0.005
    batches = kc.distribute.batches(strategy, x_train, y_train, batch_size=32, seed=arguments.seed)
    steps = arguments.epochs * len(batches)
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, steps - steps // 20, warmup_target=rate, warmup_steps=steps // 20
    )
    # The loss is SpreadLoss, and `fit` raises its margin from 0.2 to 0.9.
    with strategy.scope():
        model.compile(keras.optimizers.Adam(schedule, global_clipnorm=1.0), metrics=["accuracy"])
    start = time.perf_counter()
    model.fit(batches, epochs=arguments.epochs, shuffle=False, verbose=2)
    seconds = time.perf_counter() - start
    model = kc.distribute.local_copy(model)
    _, accuracy = model.evaluate(data.x_test, data.y_test, verbose=0)
    model.save(out / f"model_{iterations}.keras")
    runs[iterations] = {"test_accuracy": accuracy, "train_seconds": round(seconds, 1)}

    # `route` tells how much of its children's activation each class has won.
    image, (*_, last_parts, classes) = data.x_test[:1], model.encoder.layers
    parts = keras.Model(model.encoder.input, last_parts.output)(image)
    routed = classes.route(parts)
    mass = np.ravel(parts["activation"]) @ np.array(routed.couplings[0])
    picture.imshow(image[0].mean(-1), cmap="gray")
    picture.set(title=f"Iterations: {iterations}\n{accuracy:.1%} right", xticks=[], yticks=[])
    labels = range(data.num_classes)
    votes.bar(labels, mass / mass.sum())
    votes.set(title="Share of the parts routed to each class", xticks=labels, ylim=(0, 1))
    scores.bar(labels, routed.activations[0])
    scores.set(title="Activation of each class", xticks=labels, ylim=(0, 1))

figure.savefig(out / "routing.png")
results = {**runs[arguments.iterations[-1]], "by_iterations": runs}
(out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
print(results)
