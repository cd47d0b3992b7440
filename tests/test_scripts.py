"""The examples, the deployment kit and the benchmarks run."""

import itertools
import json
import re
from collections import Counter

import numpy as np
import pytest
from PIL import Image

import keras_capsules as kc
from benchmarks.baselines import (
    ConvBaseline,
    DeepCapsBaseline,
    EinsumBaseline,
    EMBaseline,
    TiledBaseline,
)
from benchmarks.group_poses import misses, turned
from benchmarks.measure import Job, Measurement, _new_inputs, measure, new_layer
from benchmarks.photo_sets import tiles
from benchmarks.routing_models import HEADS, new_model
from benchmarks.routings import seen_from
from benchmarks.stacked_steps import hat_warp
from benchmarks.table import print_table
from keras_capsules.layers._stacked.warp import pixel_positions, warp
from tests.cli.commands import train
from tests.conformance.table import small_backbone
from tests.datasets.images.samples import write_classes
from tests.support import (
    ROOT,
    assert_close,
    assert_finite_and_learning,
    needs_tensorflow,
    only_on,
    outputs_and_gradients,
    random_capsules,
    random_matrices,
    run_python,
    slow,
)

EXAMPLES = sorted(ROOT.glob("examples/*.py"))


@pytest.mark.release
@needs_tensorflow
@pytest.mark.parametrize(
    "script",
    EXAMPLES,
    ids=lambda path: path.stem,
)
def test_example(script, tmp_path):
    run_python(script, "--quick", "--seed", 1, "--out", tmp_path / "out", cwd=tmp_path)
    results = json.loads((tmp_path / "out/results.json").read_text())
    if script.stem == "small_files":
        assert results["pruned"]["sparsity"] == pytest.approx(0.8, abs=0.01)
        assert results["pruned"]["int8_gzip_bytes"] < 0.6 * results["dense"]["int8_gzip_bytes"]
        assert min(each["int8_accuracy"] for each in results.values()) > 0.8
        return
    if script.stem == "transforming_autoencoder":
        assert list(results) == ["shift", "affine", "stereo"]
        assert all(each["squared_error"] < each["error_of_copying"] for each in results.values())
    elif script.stem == "stacked_autoencoder":
        assert results["mse"] < results["mse_of_the_mean_image"]
        assert results["trained"]["prior"]["clusters"] > results["untrained"]["prior"]["clusters"]
    elif script.stem == "constellations":
        assert results["point_nll"] < results["untrained_point_nll"] - 5
        assert results["k_means"] > results["one_group"]
    elif script.stem == "visual_textual":
        # So short a run finds the actors, but cannot yet tell them apart.
        assert results["attention"]["mean_iou"] > 0.2
    elif script.stem == "steerable_capsules":
        assert results["capsules"]["worst"] > 0.8
        assert results["capsules"]["int8_pose_error"] < 20
    elif script.stem == "multi_interest":
        assert results["4 interests"]["recall_at_20"] > 0.6 > results["popularity"]["recall_at_20"]
    elif script.stem == "segmentation":
        assert results["int8_test_dice"] > 0.7
    elif script.stem == "anomaly_detection":
        for method, mean in results["mean"].items():
            assert mean["auc"] > 0.8
            assert mean["false_alarms"] < 0.12
            assert results["last_int8_auc"][method] == pytest.approx(mean["auc"], abs=0.03)
    elif script.stem in ("overlapping_digits", "robustness"):
        capsules, cnn = results["capsules"], results["cnn"]
        assert cnn["weights"] == pytest.approx(capsules["weights"], rel=0.01)
        for each in (capsules, cnn):
            if script.stem == "robustness":
                assert each["attack"]["0"] > 0.9
                assert each["attack"]["0.1"] < each["noise"]["0.1"] - 0.1
            else:
                assert each["both_right"] > 0.4  # Chance gives 1 in 45.
    else:
        assert results["test_accuracy"] > 0.8
    (picture,) = [*tmp_path.glob("out/*.png"), *tmp_path.glob("out/*.gif")]
    with Image.open(picture) as image:
        assert image.n_frames == (2 if picture.suffix == ".gif" else 1)
        assert np.std(image) > 10


@pytest.mark.release
def test_export_benchmark(tmp_path):
    arguments = ["--quick", "--fashion", "digits", "--only", "compact", "--samples", 50]
    table = run_python("-m", "benchmarks.export_modes", *arguments, cwd=tmp_path).stdout
    assert re.search(r"\| compact \| \d+ · 100.0% · ", table)
    assert "compact, float32: 0 ops" in table
    assert "compact, int8: 2 ops outside XNNPACK ['SOFTMAX']" in table


@pytest.mark.release
@needs_tensorflow
@pytest.mark.filterwarnings("ignore::keras_capsules.export.ExportWarning")
@pytest.mark.parametrize(
    ("task", "expected"), [("classification", "features: 100.00%"), ("anomaly", "AUC 1.000")]
)
def test_photo_baselines(task, expected, tmp_path, rng):
    images = rng.integers(60, size=(300, 16, 16, 3), dtype="uint8")
    images[1::2, ..., 0] += 150
    data = ["--data", write_classes(tmp_path / "data", images, ["good", "red"])]
    small_backbone().save(tmp_path / "backbone.keras")
    flags = ["--backbone", tmp_path / "backbone.keras", "--input-scale", 1 / 255, "--task", task]
    assert train(*data, *flags, "--image-size", 16, "--epochs", 20, "--out", tmp_path / "run") == 0
    assert (
        expected in run_python("-m", "benchmarks.photo_baselines", tmp_path / "run", *data).stdout
    )


@pytest.mark.release
@needs_tensorflow
@pytest.mark.filterwarnings("ignore::keras_capsules.export.ExportWarning")
def test_retinas_benchmark(tmp_path, rng):
    for split, number in itertools.product(["training", "test"], range(4)):
        pictures = {"images": rng.integers(256, size=(16, 16, 3), dtype="uint8")}
        for observer, rows in {"1st_manual": 4, "2nd_manual": 12}.items():
            pictures[observer] = np.tile(np.uint8(255) * (np.arange(16) < rows)[:, None], 16)
        for kind, pixels in pictures.items():
            (tmp_path / "data" / split / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / "data" / split / kind / f"{number}.png")
    data = ["--data", tmp_path / "data"]
    flags = ["--task", "segment", "--masks", "1st_manual", "--model", "compact_cnn", "--epochs", 1]
    assert train(*data, *flags, "--out", tmp_path / "run") == 0
    output = run_python("-m", "benchmarks.retinas", tmp_path / "run", *data).stdout
    assert "second observer: 0.500" in output
    assert re.search(r"100 times the pixels: [1-9][\d,]{2,} MB", output)


def test_pose_errors_are_measured_against_a_clockwise_turn():
    image = np.zeros((1, 5, 5, 1))
    image[0, 2, 4] = 1
    assert turned(image, 90)[0, 4, 2] == pytest.approx(1)
    right, down, none = [1, 0], [0, 1], [0, 0]
    before, after = np.array([[right] * 3] * 2), np.array([[down, right, none]] * 2)
    errors = misses(before, after, np.array([90, 200]))
    assert errors == pytest.approx(np.array([[0, 90, 90], [110, 160, 90]]), abs=1e-9)


@pytest.mark.release
def test_ratings_are_read_by_their_headings(tmp_path, rng):
    rows = [(user, rng.integers(99), 3, time) for user in range(30) for time in range(9)]
    np.savetxt(tmp_path / "plain", rows, "%d", "\t")
    header = "Ratings\nTimestamp;Rating;MovieId;UserId"
    np.savetxt(tmp_path / "sheet", np.fliplr(rows), "%d", ";", header=header, comments="")
    shop = [f'{10**18 + i},"Film, The",c{u:02},2024-01-0{t + 1},{r}' for u, i, r, t in rows]
    (tmp_path / "shop").write_text("\n".join(["product_id,title,customer_id,date,rating", *shop]))
    # pandas writes its index first, under an empty heading.
    header, indexed = "\tuser\titem\trating\ttime", np.column_stack([range(len(rows)), rows])
    np.savetxt(tmp_path / "frame", indexed, "%d", "\t", header=header, comments="")
    results = []
    for name in ("plain", "sheet", "shop", "frame"):
        flags = ["--data", tmp_path / name, "--interests", 1, "--epochs", 1, "--out", tmp_path]
        run_python(ROOT / "examples/multi_interest.py", *flags)
        results.append(json.loads((tmp_path / "results.json").read_text())["item-to-item cosine"])
    assert results[0] == results[1] == results[2] == results[3]
    assert results[0]["recall_at_50"] > 0


@pytest.mark.release
@pytest.mark.parametrize("headings", ["song,listener,rating,when", "user,item,time,timestamp"])
def test_unknown_or_ambiguous_headings_of_ratings_are_refused(headings, tmp_path):
    (tmp_path / "ratings.csv").write_text(f"{headings}\n1,2,3,4\n")
    script = [ROOT / "examples/multi_interest.py", "--data", "ratings.csv"]
    result = run_python(*script, cwd=tmp_path, status=2)
    assert "line 1 of ratings.csv must have the headings user, item and time" in result.stderr


@pytest.mark.release
@only_on("tensorflow")
def test_group_poses_benchmark():
    output = run_python("-m", "benchmarks.group_poses", "--data", "digits", "--epochs", 1).stdout
    assert len(re.findall(r"At random angles: \d+\.\d for the true class", output)) == 2


@pytest.mark.release
@only_on("tensorflow")
@pytest.mark.parametrize("network", ["matrix", "deepcaps", "stacked"])
def test_paper_sizes_benchmark(network, tmp_path, rng):
    x, y = rng.integers(256, size=(138, 17, 17), dtype="uint8"), np.arange(138) % 2
    np.savez(tmp_path / "data.npz", x_train=x[10:], y_train=y[10:], x_test=x[:10], y_test=y[:10])
    arguments = [network, "--data", tmp_path / "data.npz", "--epochs", 1]
    output = run_python("-m", "benchmarks.paper_sizes", *arguments).stdout
    assert re.search(r"\bloss: -?\d", output)
    assert re.search(r": \d+\.00%\n$", output)


@pytest.mark.release
@only_on("tensorflow")
def test_routings_benchmark(tmp_path):
    arguments = ["--data", "digits", "--only", "em", "pooled", "--seeds", 0, "--out", tmp_path]
    table = run_python("-m", "benchmarks.routings", *arguments, "--epochs", 8).stdout
    assert re.search(r"\| EM, two passes \| [\d,]+ \| 9\d\.\d ± 0\.0 \|", table)
    assert list(tmp_path.glob("*/routings.png"))


@pytest.mark.release
@only_on("tensorflow")
def test_em_passes_benchmark(tmp_path):
    x, y = np.zeros((420, 17, 17), "uint8"), np.arange(420) % 2
    x[y == 1, :8] = 255
    np.savez(tmp_path / "data.npz", x_train=x[20:], y_train=y[20:], x_test=x[:20], y_test=y[:20])
    arguments = [
        "--data",
        tmp_path / "data.npz",
        "--only",
        "two",
        "--rates",
        0.02,
        "--out",
        tmp_path,
    ]
    table = run_python("-m", "benchmarks.em_passes", *arguments).stdout
    assert "| two | 100.0% |" in table


def test_all_heads_have_one_stem_and_nearly_as_many_weights():
    first, *others = (new_model(head, (32, 32, 3), 43) for head in HEADS)
    for other in others:
        assert other.count_params() == pytest.approx(first.count_params(), rel=0.07)
        assert [x.shape for x in other.weights[:20]] == [x.shape for x in first.weights[:20]]


def test_a_view_from_the_side_shrinks_a_disc_along_one_axis():
    rows, columns = np.mgrid[-32:33, -32:33]
    discs = np.tile((np.hypot(rows, columns) < 12)[..., None], (3, 1, 1, 1)).astype("float32")
    for seen in seen_from(discs, 60, 25):
        variances = np.linalg.eigvalsh(
            np.cov([rows.ravel(), columns.ravel()], aweights=seen.ravel())
        )
        assert np.sqrt(variances) == pytest.approx([3, 6], rel=0.05)


def test_the_exposures_of_a_tile_stay_on_one_side(tmp_path):
    for kind, tile, exposure in itertools.product(["Free", "Crack"], range(20), range(1, 7)):
        (tmp_path / f"MT_{kind}/Imgs").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"MT_{kind}/Imgs/exp{exposure}_num_{100 * tile + exposure}.jpg").touch()
    places = {(to, int(file.stem.split("_")[-1]) // 100) for file, to in tiles(tmp_path)}
    assert Counter(to for to, _ in places) == {"train/Free": 12, "test/Free": 5, "test/Crack": 13}


@pytest.mark.release
def test_edge_benchmark(tmp_path):
    pytest.importorskip("tflite_micro")
    arguments = ["--quick", "--fashion", "digits", "--only", "compact"]
    table = run_python("-m", "benchmarks.edge", *arguments, cwd=tmp_path).stdout
    assert re.search(r"\| compact \| [\d.]+% \| .* \| 0 · 0 \| ", table)


@pytest.mark.parametrize("baseline", [TiledBaseline, EinsumBaseline])
@pytest.mark.parametrize("share_weights", [False, True])
def test_baselines_compute_what_the_layer_does(rng, baseline, share_weights):
    x = random_capsules(rng, (2, 6, 4))
    ours, other = (each(3, 5, share_weights=share_weights) for each in (kc.CapsuleLayer, baseline))
    expected = ours(x)
    other.build(x.shape)
    other.set_weights(ours.get_weights())
    assert_close(other(x), expected)


@pytest.mark.parametrize("is_deepcaps", [False, True])
def test_convolutional_baselines_compute_what_the_layers_do(rng, is_deepcaps):
    x = random_capsules(rng, (2, 3, 4, 6, 2))
    layer = kc.layers.DeepCapsConv if is_deepcaps else kc.layers.ConvCapsule2D
    ours = layer(3, 5, 3, padding="same")
    expected = ours(x)
    other = (DeepCapsBaseline if is_deepcaps else ConvBaseline)(3, 5)
    other.build(x.shape)
    kernel, *bias = ours.get_weights()
    kernel = np.einsum("hwjde->hwdje" if is_deepcaps else "hwijde->ihwdje", kernel)
    other.set_weights([kernel.reshape(other.kernel.shape), *bias])
    assert_close(other(x), expected)


def test_both_warps_agree(rng):
    arguments = rng.normal(size=(3, 4, 5, 2)), rng.normal(size=(2, 3, 6)), pixel_positions(6, 7)
    assert_close(hat_warp(*arguments), warp(*arguments))


def test_textbook_em_computes_what_the_layer_does(rng):
    x = random_matrices(rng, (2, 5, 7, 2))
    ours, other = kc.layers.MatrixConvCapsule2D(3, 3, strides=2), EMBaseline(3)
    expected = ours(x)
    other(x)
    pairs = zip(ours.get_weights(), other.weights, strict=True)
    other.set_weights([values.reshape(weight.shape) for values, weight in pairs])
    for name, values in other(x).items():
        assert_close(np.reshape(values, expected[name].shape), expected[name], atol=1e-4)


@only_on("tensorflow")
@pytest.mark.parametrize(
    "layer",
    ["deepcaps", *map(slow, ["matrix", "example_cnn", "example_capsules", "stacked:likelihood"])],
)
def test_a_benchmarks_layer_has_a_gradient_to_time(layer):
    job = Job(layer, batch=2, side=4, children=2, parents=2)
    layer, inputs = new_layer(job), _new_inputs(job)
    layer(inputs)
    assert_finite_and_learning(outputs_and_gradients(layer, inputs, layer.trainable_weights))


SLEEPY_PEER = """
import time
import keras
import tensorflow as tf

def after(seconds, x):
    late = tf.numpy_function(lambda x: time.sleep(seconds) or x, [x], x.dtype)
    return tf.ensure_shape(late, x.shape)

class CapsuleLayer(keras.Layer):
    def __init__(self, parents, dim):
        super().__init__()

    def build(self, input_shape):
        pass

    def call(self, x):
        return tf.custom_gradient(lambda x: (after(0.02, x), lambda dy: after(0.1, dy)))(x)
"""


@pytest.mark.release
@only_on("tensorflow")
def test_benchmark_times_both_passes_of_a_peer(tmp_path):
    (peer := tmp_path / "capsulelayers.py").write_text(SLEEPY_PEER)
    found = measure(Job(str(peer), batch=2, children=4, seconds=0.01))
    assert found.forward_ms >= 20
    assert found.step_ms >= 120


@pytest.mark.release
@only_on("tensorflow")
def test_benchmarks_do_not_inherit_the_peak_memory_of_their_caller():
    ballast = np.ones(2**31, "uint8")
    found = measure(Job("einsum", seconds=0.01))
    assert 100 < found.peak_mb < ballast.nbytes / 2**20


def test_benchmark_table_gives_medians_and_ratios_to_the_first_row(monkeypatch, capsys):
    steps = {"ours": iter([10, 90, 20]), "tiled": iter([70, 50, 1])}
    monkeypatch.setattr(
        "benchmarks.table.measure", lambda job: Measurement(1.5, next(steps[job.layer]), 300, 2)
    )
    monkeypatch.setattr("benchmarks.limit._multiply_adds_per_second", lambda: 1e11)
    print_table("Dense", {name: Job(name) for name in steps}, rounds=3)
    assert capsys.readouterr().out.splitlines()[-2:] == [
        # 3 x 64 x 1152 x 10 x 16 x (8 + 5) multiply-adds take 4.6 ms.
        "| ours | 1.50 | 20.0 | 1.0 | 300 | 2.0 | 23% |",
        "| tiled | 1.50 | 50.0 | 2.5 | 300 | 2.0 |  |",
    ]


@pytest.mark.release
def test_whole_models_benchmark():
    table = run_python("-m", "benchmarks.whole_models", "--quick").stdout
    assert re.search(r"\| `capsnet` \| 8,215,568 \| [1-9][\d,]* \| [1-9][\d,]* \|", table)
