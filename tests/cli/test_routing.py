import inspect
import json

import keras
import numpy as np
import pytest

import _keras_capsules_flags as offered
import keras_capsules as kc
from keras_capsules.cli import _models, _recipe
from keras_capsules.routing._lookup import _BY_NAME
from tests.cli.commands import train
from tests.support import slow


def routings_in(run):
    layers = keras.saving.load_model(run / "model.keras").encoder.layers
    return [each.routing for each in layers if hasattr(each, "routing")]


def test_every_named_routing_is_offered():
    assert set(offered.ROUTINGS) == {*_BY_NAME, "uniform"}


@pytest.mark.parametrize(
    "name", ["inverted_attention", *map(slow, offered.ROUTINGS[:4]), slow("self_routing")]
)
@pytest.mark.filterwarnings("ignore::keras_capsules.export.ExportWarning")
def test_each_routing_learns_and_exports(name, tmp_path):
    assert train("--routing", name, "--epochs", 8, "--out", tmp_path / "run") == 0
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert results["routing"] == name
    assert min(results["test_accuracy"], results["tflite_accuracy"]) > 0.85
    assert [type(each) for each in routings_in(tmp_path / "run")] == [_BY_NAME[name]]


@pytest.mark.release
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["variational_bayes", "self_routing"])
def test_a_later_run_keeps_the_routing_for_other_classes(name, tmp_path, digits, capsys):
    for count in (3, 4):
        kept = digits.y_train < count
        np.savez(tmp_path / f"{count}.npz", x=digits.x_train[kept], y=digits.y_train[kept])
    first, second = tmp_path / "first", tmp_path / "second"
    assert (
        train("--data", tmp_path / "3.npz", "--routing", name, "--epochs", 1, "--out", first) == 0
    )
    later = ["--data", tmp_path / "4.npz", "--from", first, "--epochs", 5, "--out", second]
    assert train(*later, "--routing", "em") != 0
    assert f"that run has {name}" in capsys.readouterr().err
    assert train(*later) == 0
    assert [type(each) for each in routings_in(second)] == [_BY_NAME[name]]


@pytest.mark.parametrize(
    "flags",
    [
        ["--model", "compact_cnn"],
        ["--model", "steerable_capsnet"],
        ["--task", "cluster"],
        ["--task", "anomaly"],
        ["--task", "segment", "--model", "compact_cnn"],
    ],
)
def test_a_model_without_a_choice_says_so(flags, capsys):
    assert train(*flags, "--routing", "em") != 0
    assert "has no choice of routing. Drop --routing." in capsys.readouterr().err


def test_all_other_models_take_a_routing():
    names = {name for recipes in _recipe.RECIPES.values() for name in recipes}
    for name in names - {*_models.WITHOUT_CHOICE_OF_ROUTING, "segcaps", "ucaps"}:
        assert "routing" in inspect.signature(getattr(kc.models, name)).parameters


def test_self_routing_cannot_give_several_labels(tmp_path, digits, capsys):
    for at, image in enumerate(digits.x_test[:20]):
        keras.utils.save_img(tmp_path / f"{at}.png", image)
    rows = [f"{at}.png,{['a', 'b', 'a|b'][at % 3]}" for at in range(20)]
    (tmp_path / "tags.csv").write_text("\n".join(["file,tags", *rows]))
    data = ["--data", tmp_path, "--labels", tmp_path / "tags.csv"]
    assert train(*data, "--routing", "self_routing") != 0
    assert "need not sum to 1" in capsys.readouterr().err


@pytest.mark.parametrize("model", ["matrix_capsnet", "compact_capsnet"])
def test_mixtures_of_gaussians_get_two_passes(model):
    recipe = _recipe.recipe_for("quick", model)
    for name in ("em", "variational_bayes"):
        layer = kc.CapsuleLayer(2, 4, routing=recipe.with_routing(name).model_options["routing"])
        assert (type(layer.routing), layer.routing.iterations) == (_BY_NAME[name], 2)
    assert layer.routing.affine_logits
    assert recipe.with_routing("dynamic").model_options["routing"] == "dynamic"


def test_uniform_routing_is_one_pass(tmp_path):
    assert train("--routing", "uniform", "--epochs", 8, "--out", tmp_path / "run") == 0
    (routing,) = routings_in(tmp_path / "run")
    assert (type(routing), routing.iterations) == (kc.routing.DynamicRouting, 1)


def test_the_recipes_abbreviation_still_works():
    assert offered.build_parser().parse_args(["train", "--r", "accurate"]).recipe == "accurate"
