"""From a folder of one's own images to a report, an evaluation and predictions."""

import base64
import csv
import functools
import html.parser
import http.server
import io
import json
import os
import re
import shutil
import subprocess
import threading
import urllib.parse
from xml.etree import ElementTree

import keras
import numpy as np
import pytest

import keras_capsules as kc
from keras_capsules._common import memory
from tests.cli.commands import command, train
from tests.datasets.images.samples import smooth_images, write_classes
from tests.support import ROOT, run_python

# In the order that they are numbered.
NAMES = ("<img src=x onerror=document.write(1)>", '=1+1;"$a^$",b', "猫\x1b[2J")
SHOWN = [*NAMES[:2], "猫\\x1b[2J"]
MODELS = ["run", "alone/copy.keras", "alone/copy.tflite"]
# Black images lie in two classes on purpose.
pytestmark = pytest.mark.filterwarnings("ignore:.*occur in more than one")
ALL_NEW = ["--data", "new", "--split", "all"]


def save_in_bold(image, path):
    image.save(path.with_name(f"<b>{path.name}.png"))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A run on red, green and blue images. Black ones in two classes ensure mistakes."""
    home = tmp_path_factory.mktemp("home")
    images = smooth_images(60, (24, 32)) * np.tile(np.eye(3, dtype="uint8"), (20, 1))[:, None, None]
    write_classes(home / "colours", images, NAMES, save_in_bold)
    write_classes(home / "new", images[2:9:3, ::2], NAMES[2:])
    for name in NAMES[:2]:
        write_classes(home / "colours" / name, 0 * images[:20], ["black"], save_in_bold)
    flags = ["--image-size", "9x12", "--augment", "flip", "--balance", "--batch-size", 16]
    flags += ["--validation-split", 0.1, "--epochs", 12, "--seed", 3]
    assert train("--data", home / "colours", "--out", home / "run", *flags) == 0
    (home / "alone").mkdir()
    for suffix in ("keras", "tflite"):
        shutil.copy(home / f"run/model.{suffix}", home / f"alone/copy.{suffix}")
    return home


@pytest.fixture
def output(home, monkeypatch, capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert command(*arguments) == status
        return capsys.readouterr()

    monkeypatch.chdir(home)
    return run


def test_the_run_notes_its_options(home):
    results = json.loads((home / "run/results.json").read_text())
    assert (results["class_names"], results["image_shape"]) == (list(NAMES), [9, 12, 3])
    assert (results["augment"], results["balance"]) == (["flip"], True)
    assert len(results["history"]["val_accuracy"]) == 12


@pytest.mark.parametrize("model", MODELS)
def test_every_kind_of_model_knows_its_names_and_size(output, model):
    rows = json.loads(output("predict", model, "new", "--format", "json").out)
    assert [each["class"] for each in rows] == [NAMES[2]] * 3
    assert rows[0]["file"] == f"new/{NAMES[2]}/00000.png"
    assert list(rows[0]["scores"]) == list(NAMES)
    found = json.loads(output("evaluate", model, *ALL_NEW, "--format", "json").out)
    assert (found["split"], found["confusion"]) == ("all", [[0, 0, 0], [0, 0, 0], [0, 0, 3]])


def test_evaluate_finds_the_runs_own_test_images(output, home):
    results = json.loads((home / "run/results.json").read_text())
    for model, key in {"run": "test_accuracy", "run/model.tflite": "tflite_accuracy"}.items():
        last = output("evaluate", model, "--data", "colours").out.splitlines()[-1]
        assert last == f"Accuracy {results[key]:.2%} on the 20 test images of colours"
    assert (
        "all 100 images" in output("evaluate", MODELS[2], "--data", "colours", "--split", "all").out
    )


def test_evaluate_warns_when_training_images_may_count(output):
    with pytest.warns(UserWarning, match="even any that the model was trained on"):
        assert "all 100 images" in output("evaluate", MODELS[2], "--data", "colours").out


def test_a_short_run_on_train_and_val_folders(output, home, tmp_path):
    for split, count in {"train": 18, "val": 6}.items():
        images = (
            smooth_images(count) * np.tile(np.eye(3, dtype="uint8"), (6, 1))[:count, None, None]
        )
        write_classes(tmp_path / "data" / split, images, "rgb")
    flags = ["--data", tmp_path / "data"]
    output("train", *flags, "--out", tmp_path / "run", "--epochs", 12, "--validation-split", 0.1)
    printed = output("evaluate", tmp_path / "run", *flags, "--split", "val").out
    assert "Accuracy 100.00% on the 6 val images" in printed


def test_predict_gives_a_scorers_verdicts(output, home, tmp_path):
    scorer = kc.anomaly.Scorer(keras.saving.load_model(home / "run/model.keras"))
    scores = scorer.score(kc.datasets.load_images("new", image_size=(9, 12)))
    scorer.threshold = float(np.sort(scores)[:2].mean())
    scorer.save(tmp_path / "scorer.keras")
    output("export", tmp_path / "scorer.keras", "--input-scale", 1 / 255)
    for name in ("scorer.keras", "scorer.tflite"):
        rows = json.loads(output("predict", tmp_path / name, "new", "--format", "json").out)
        assert [each["score"] for each in rows] == pytest.approx(scores, abs=1e-4)
        assert [each["anomaly"] for each in rows] == (scores > scorer.threshold).tolist()


def test_names_stay_text_in_a_table_and_in_csv(output):
    assert "\x1b" not in output("predict", MODELS[2], "colours").out
    text = output("predict", MODELS[2], "colours", "--format", "csv").out
    rows = list(csv.DictReader(io.StringIO(text)))
    assert len(rows) == 100
    assert {each["class"] for each in rows} == {SHOWN[0], f"'{SHOWN[1]}", SHOWN[2]}
    text = output("evaluate", MODELS[2], *ALL_NEW, "--format", "csv").out
    assert list(csv.reader(io.StringIO(text)))[2] == [f"'{SHOWN[1]}", "0", "0", "", ""]


def test_a_bad_file_costs_no_other_prediction(output, tmp_path):
    (tmp_path / "broken.jpg").write_bytes(b"\xff\xd8\xff")
    (tmp_path / "notes.txt").write_text("about")
    np.save(tmp_path / "two.npy", smooth_images(2))
    printed = output("predict", MODELS[2], tmp_path, "new", tmp_path / "two.npy", status=1)
    assert len(printed.out.splitlines()) == 1 + 3 + 2
    assert "two.npy[1]" in printed.out
    assert re.fullmatch(r"keras-capsules: error: '.*broken\.jpg' [^\n]*\n", printed.err)


def test_a_model_of_raw_pixels_gets_its_own_scale(output, tmp_path):
    layers = [keras.Input((8, 8, 3)), keras.layers.GlobalMaxPooling2D()]
    keras.Sequential(layers).save(tmp_path / "raw.keras")
    scale = ["--input-scale", 2, "--input-offset", -1]
    output("export", tmp_path / "raw.keras", *scale)
    expected = output("predict", tmp_path / "raw.keras", "new", *scale).out
    assert output("predict", tmp_path / "raw.tflite", "new").out == expected
    assert float(expected.split()[-1]) > 100
    with pytest.warns(UserWarning, match="does not say how to scale"):
        output("predict", tmp_path / "raw.keras", "new")


def test_export_brings_own_data_to_the_models_size(output, tmp_path):
    np.savez(tmp_path / "data.npz", x=smooth_images(6), y=np.arange(6) % 3)
    output("export", "run", tmp_path / "out.tflite", "--data", tmp_path / "data.npz")
    assert kc.export.TFLiteModel(tmp_path / "out.tflite").class_names == list(NAMES)


def test_the_kits_script_agrees_with_predict(output, home):
    path = home / "new" / NAMES[2] / "00000.png"
    (row,) = json.loads(output("predict", MODELS[2], path, "--format", "json").out)
    printed = run_python(ROOT / "export/infer.py", home / MODELS[2], path).stdout.split("\t")
    assert float(printed[2]) == pytest.approx(row["score"], abs=0.006)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", "nowhere", "new"], "'nowhere', not found"),
        (["predict", "run", "nowhere"], "No file or folder 'nowhere'"),
        (["predict", "run/results.json", "new"], "not a complete .keras file"),
        (["predict", MODELS[2], "alone"], "'alone' holds no images"),
        (["predict", MODELS[2], "new", "--class-names", "a"], "--class-names must name each"),
        (["evaluate", MODELS[2], "--data", "digits"], "which the model lacks"),
        (["evaluate", MODELS[2], "--data", "new", "--split", "test"], "--split must be 'all'"),
        (["train", "--data", "new"], "'new' must have at least two classes"),
        (["train", "--image-size", 4], "--image-size changes their size"),
        (["train", "--image-size", 4000], "--image-size must be at most 1024"),
    ],
)
def test_bad_input_ends_in_one_line(output, home, arguments, message):
    printed = output(*arguments, status=1)
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err
    assert not (home / "runs").exists()


def test_routing_that_cannot_fit_is_refused(output, monkeypatch):
    with pytest.raises(ValueError, match="Shrink the images or the grid"):
        kc.CapsuleLayer(1000, 16)(keras.Input((2000, 2000, 32, 8)))
    monkeypatch.setattr(memory, "total_bytes", lambda: 1e8)
    flags = ["--model", "capsnet", "--image-size", 24, "--epochs", 1]
    assert "Lower --image-size or --batch-size" in output("train", *flags, status=1).err


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.texts = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def assert_is_the_report(text):
    page = Page(text)
    assert not page.tags & {"script", "b", "link"}
    assert {*SHOWN, "model.tflite", "int8"} <= set(page.texts)
    assert any(re.fullmatch(r".+/<b>\d+\.png", each) for each in page.texts)
    assert all(each.startswith("data:image/") for each in page.sources)
    figures = [each.split(",")[1] for each in page.sources if "svg" in each[:20]]
    labels = [set(ElementTree.fromstring(base64.b64decode(each)).itertext()) for each in figures]
    assert len(labels) == 6
    assert set(SHOWN[1:]) <= labels[1]


def test_the_report_holds_everything_and_names_stay_text(home):
    assert_is_the_report((home / "run/report.html").read_text(encoding="utf-8"))


@pytest.mark.release
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the PATH")
def test_the_report_in_a_browser(home, tmp_path):
    """A page around it waits for it to load, and then tells what the browser made of it."""
    shutil.copy(home / "run/report.html", tmp_path)
    (tmp_path / "index.html").write_text(
        '<iframe src="report.html" width="400"></iframe><script>onload = () => {'
        "const page = frames[0].document, root = page.documentElement;"
        "const broken = [...page.images].filter(each => !each.naturalWidth).length;"
        "const facts = [broken, root.scrollWidth > root.clientWidth, root.outerHTML];"
        "document.body.textContent = encodeURIComponent(JSON.stringify(facts)) }</script>"
    )
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = ["--headless", "--dump-dom", f"--user-data-dir={tmp_path / 'profile'}"]
        flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
        address = f"http://127.0.0.1:{server.server_port}/"
        dom = subprocess.run(["chromium", *flags, address], capture_output=True, timeout=120).stdout
        server.shutdown()
    broken, overflows, text = json.loads(urllib.parse.unquote("".join(Page(dom.decode()).texts)))
    assert (broken, overflows) == (0, False)
    assert_is_the_report(text)
