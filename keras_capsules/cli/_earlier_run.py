"""The run that `train --from` starts with: its model, its size of images, and its splits."""

import argparse
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np

from keras_capsules._common.arguments import invalid
from keras_capsules._common.saving import load_model
from keras_capsules.cli._model_kinds import layout_of
from keras_capsules.cli._models import DEFAULT_MODEL, HEADS, SEGMENT, SIGNAL, TASK_MODELS
from keras_capsules.cli._run_folder import KERAS_FILE
from keras_capsules.cli._saved import model_file, results_beside
from keras_capsules.cli._task import UNLABELLED
from keras_capsules.datasets import Dataset
from keras_capsules.datasets._signals.load import Layout

_FIXED_FLAGS = (
    "model",
    "routing",
    "recipe",
    "decoder",
    "backbone",
    "input_scale",
    "input_offset",
    "clusters",
)
_KEPT_UNLESS_GIVEN = (
    "normal",
    "false_alarm_rate",
    "balance",
    "masks",
    "classes",
    "void",
    "columns",
)


@dataclass(frozen=True)
class EarlierRun:
    """`path` is its model's file, and `results` what lies beside that."""

    name: str
    path: Path
    results: dict[str, Any]

    @classmethod
    def at(cls, given: Path | None, out: Path | None) -> Self | None:
        if given is None:
            return None
        path = model_file(given)
        if path.name != KERAS_FILE or not (results := results_beside(path)):
            fix = "To build on another .keras file, pass it as --backbone."
            raise invalid("--from", "a folder that train wrote", str(given), fix)
        if out is not None and path.resolve().is_relative_to(out.expanduser().resolve()):
            fix = "A stopped run needs the earlier one to go on."
            raise invalid("--out", "another folder than --from", str(out), fix)
        return cls(str(given), path, results)

    @property
    def channels(self) -> int:
        return int(self.results["image_shape"][-1])

    @property
    def layout(self) -> Layout:
        """The series that a signal model takes."""
        return layout_of(load_model(self.path))

    @property
    def settings(self) -> dict[str, Any]:
        """The splits stay the same, or the test images would be some that it was trained on."""
        return {
            "from": self.name,
            "split_seed": self.results.get("split_seed", self.results["seed"]),
        }

    def applied_to(self, given: argparse.Namespace) -> argparse.Namespace:
        """Fills in the flags that shape the model, and refuses other values for them."""
        results, arguments = self.results, argparse.Namespace(**vars(given))
        task = results.get("task", "")
        kept = {
            **{name: results.get(name) for name in _FIXED_FLAGS},
            "image_size": tuple(results["image_shape"][:2]),
            "task": task if task in ("anomaly", *TASK_MODELS) else "classification",
        }
        if task in (SEGMENT, SIGNAL):
            size = results.get("image_size")
            kept |= {"image_size": size and tuple(size)}
            arguments.patch_size = given.patch_size or (
                tuple(results["image_shape"][:2]) if task == SEGMENT else None
            )
        defaults = {"model": DEFAULT_MODEL, "task": "classification"}
        for name, value in kept.items():
            asked = getattr(given, name)
            if (
                asked not in (defaults.get(name), value)
                and TASK_MODELS.get(task, HEADS).get(asked) != value
            ) or (value is None and asked is not None):
                why = "was trained without it" if value is None else f"has {value}"
                allowed = f"left out with --from, since that run {why}"
                raise invalid(f"--{name.replace('_', '-')}", allowed, asked)
            setattr(arguments, name, value)
        if given.validation_split is None and (results["validation_split"] or not given.patience):
            arguments.validation_split = results["validation_split"]
        for name in _KEPT_UNLESS_GIVEN:
            setattr(
                arguments, name, getattr(given, name) or results.get(name, getattr(given, name))
            )
        if given.augment is None and bool(given.fine_tune) == ("fine_tune" in results):
            arguments.augment = results["augment"] or False
        return arguments

    def copy_into(self, model: keras.Model, names: Sequence[str], wider: keras.Model) -> None:
        """Copies the weights, those of a class by its name. `wider` has one class more."""
        known = self.results["class_names"]
        pairs = [(at, known.index(each)) for at, each in enumerate(names) if each in known]
        old = load_model(self.path).get_weights()
        for weight, values, other in zip(model.weights, old, wider.weights, strict=True):
            if weight.shape == other.shape or list(names) == known:
                weight.assign(values)
                continue
            axis, *more = np.flatnonzero(np.subtract(other.shape, weight.shape))
            new, values = (np.moveaxis(x, axis, 0) for x in (np.array(weight.numpy()), values))
            width = other.shape[axis] - weight.shape[axis]
            # The hidden layer of compact_cnn grows with the classes, but belongs to none.
            if not more and (len(new), len(values)) == (width * len(names), width * len(known)):
                for at, was in pairs:
                    new[at * width :][:width] = values[was * width :][:width]
                weight.assign(np.moveaxis(new, 0, axis))
        if model is not wider and (count := len(names) - len(pairs)):
            print(f"{count} class(es) are not in '{self.name}', and are learned anew")

    def warn_of_seen_images(self, data: Dataset, checksum: str) -> None:
        is_related = set(data.class_names) & set(self.results["class_names"]) - {UNLABELLED}
        if is_related and checksum != self.results["data_checksum"]:
            warnings.warn(
                f"The training images differ from those of '{self.name}'. Unless the test images "
                "have a folder of their own, some may be ones that it was trained on, and the "
                "accuracy too high.",
                stacklevel=1,
            )
