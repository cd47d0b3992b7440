"""The flags of the `keras-capsules` command. Like the launcher, it must not import Keras."""

import argparse
import contextlib
import importlib.metadata
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

MODELS = (
    "compact_capsnet",
    "capsnet",
    "efficient_capsnet",
    "deepcaps",
    "matrix_capsnet",
    "group_capsnet",
    "steerable_capsnet",
    "compact_cnn",
    "segcaps",
    "ucaps",
)
ROUTINGS = (
    "dynamic",
    "em",
    "self_attention",
    "variational_bayes",
    "inverted_attention",
    "self_routing",
    "uniform",
)
RECIPES = ("quick", "accurate", "photos")
TASKS = ("classification", "anomaly", "segment", "signal", "cluster")
CHANGES = (
    "shift",
    "rotate",
    "zoom",
    "flip",
    "brightness",
    "pixel_shift",
    "crop",
    "contrast",
    "resize_filter",
)
MODES = ("float32", "float16", "dynamic_range", "int8", "int16x8")
STRATEGIES = ("auto", "default", "mirrored", "multi_worker", "tpu")
PRECISIONS = ("float32", "mixed_float16", "mixed_bfloat16")
BACKENDS = ("tensorflow", "jax", "torch")
# Newer flags begin as these do, which would make a script's abbreviations of them ambiguous.
_KEEP_THEIR_ABBREVIATIONS = {
    "train": ("--image-size", "--model", "--precision", "--recipe"),
    "evaluate": ("--class-names", "--format", "--verbose"),
    "predict": ("--class-names",),
    "export": ("--batch-size", "--class-names", "--float-routing", "--min-agreement", "--verbose"),
}


class _Command(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        def spelled_out(word: str) -> str:
            start, *value = word.partition("=")
            flags = _KEEP_THEIR_ABBREVIATIONS[self.prog.split()[-1]] if len(start) > 2 else ()
            return "".join([next((x for x in flags if x.startswith(start)), start), *value])

        return super().parse_known_args(list(map(spelled_out, args)), namespace)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="keras-capsules", description="Capsule networks for Keras 3."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {_version()}")
    commands = parser.add_subparsers(
        dest="command", required=True, metavar="COMMAND", parser_class=_Command
    )
    for add in (_add_train, _add_evaluate, _add_predict, _add_export):
        command = add(commands)
        command.add_argument(
            "--backend",
            choices=BACKENDS,
            metavar="NAME",
            help=f"{', '.join(BACKENDS)} (default: KERAS_BACKEND, or else tensorflow, but jax to "
            "train on a TPU that only it can use)",
        )
        command.add_argument(
            "--verbose", action="store_true", help="show framework logs and tracebacks"
        )
    return parser


def _add_train(commands: Any) -> Any:
    train = commands.add_parser(
        "train",
        help="train a capsule network and export it to int8 TFLite",
        description="Train a capsule network, and write model.keras, an int8 "
        "model.tflite, results.json and report.html. If it is stopped, run the same command to "
        "go on.",
    )
    _add_data_flags(train.add_argument_group("data"))
    _add_model_flags(train.add_argument_group("model"))
    _add_training_flags(train.add_argument_group("training"))
    train.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="where to write (default: a new numbered folder under runs/)",
    )
    train.add_argument(
        "--overwrite", action="store_true", help="replace a finished or different run in --out"
    )
    return train


def _add_data_flags(train: Any) -> None:
    train.add_argument(
        "--data",
        default="digits",
        metavar="NAME_OR_PATH",
        help="digits (the default; needs no download), mnist, fashion-mnist, cifar10, a folder of "
        "class folders, a .npz file, or a folder of IDX, SVHN or smallNORB files",
    )
    _add_label_flags(train)
    _add_normal_flag(train)
    train.add_argument(
        "--image-size",
        type=_image_size,
        metavar="SIZE",
        help="a side, or HEIGHTxWIDTH, to stretch images to (default: their own, up to 64 for "
        "image files unless they have masks, and 224 for a backbone)",
    )
    train.add_argument(
        "--patch-size",
        type=_image_size,
        metavar="SIZE",
        help="what a segmenter sees at once (default: whole images up to 256, and else 128)",
    )
    train.add_argument(
        "--augment",
        nargs="*",
        choices=CHANGES,
        metavar="CHANGE",
        help=f"change training images at random, in place of the recipe's changes: "
        f"{', '.join(CHANGES)} (alone: the first three)",
    )
    train.add_argument(
        "--no-augment",
        action="store_false",
        dest="augment",
        default=None,
        help="leave out the changes that the recipe makes",
    )
    train.add_argument(
        "--flip", action="store_true", help="also mirror images, where left and right do not matter"
    )
    train.add_argument(
        "--balance", action="store_true", help="train on all classes alike, by repeating rare ones"
    )
    train.add_argument(
        "--validation-split",
        type=_real_number("from 0 to below 1", lambda x: 0 <= x < 1),
        metavar="SHARE",
        help="of the training images, to test on after each epoch, if the data has no such split "
        "(default: up to 0.1 in the photos recipe, and else 0)",
    )


def _add_model_flags(train: Any) -> None:
    train.add_argument(
        "--task",
        default=TASKS[0],
        choices=TASKS,
        metavar="NAME",
        help="classification (the default); anomaly, which learns from good images alone; segment, "
        "for images with masks; signal, for series in CSV files or a .npz file; or cluster, which "
        "sorts images that have no labels",
    )
    train.add_argument(
        "--clusters",
        type=_whole_number(2),
        metavar="N",
        help="how many to find (default: as many as the data has classes, or else 10)",
    )
    train.add_argument(
        "--false-alarm-rate",
        type=_real_number("between 0 and 1", lambda x: 0 < x < 1),
        metavar="SHARE",
        help="of good images that may count as anomalies (default: 0.05)",
    )
    train.add_argument(
        "--backbone",
        metavar="NAME_OR_PATH",
        help="a pretrained network to build on: a keras.applications name such as MobileNetV2, a "
        ".keras file, or a timm model such as hf://timm/resnet18.a1_in1k",
    )
    train.add_argument(
        "--fine-tune",
        type=_whole_number(0),
        metavar="N",
        help="epochs in which the backbone learns too, after its head (default: 0)",
    )
    _add_scale_flags(train, "a --backbone file", "1/255")
    train.add_argument(
        "--from",
        dest="earlier_run",
        type=Path,
        metavar="RUN",
        help="start with the weights of this run, for more epochs or for other classes",
    )
    train.add_argument(
        "--model",
        default=MODELS[0],
        choices=MODELS,
        metavar="NAME",
        help=f"{', '.join(MODELS)} (default: %(default)s); compact_cnn is the same without "
        "capsules, for masks and signals too, and the last two are for --task segment",
    )
    train.add_argument(
        "--routing",
        choices=ROUTINGS,
        metavar="NAME",
        help=f"{', '.join(ROUTINGS)} (default: the model's own)",
    )
    train.add_argument(
        "--recipe",
        choices=RECIPES,
        metavar="NAME",
        help="photos (the default for image files), quick (the default otherwise), or accurate, "
        "which is for the compact models on small grey images",
    )
    train.add_argument(
        "--decoder",
        action=argparse.BooleanOptionalAction,
        help="also learn to redraw the images (default: on for capsnet, efficient_capsnet, "
        "deepcaps, segcaps and ucaps)",
    )


def _add_training_flags(train: Any) -> None:
    train.add_argument(
        "--epochs",
        type=_whole_number(1),
        metavar="N",
        help="passes over the training images (default: more for fewer images)",
    )
    train.add_argument(
        "--batch-size",
        type=_whole_number(1),
        metavar="N",
        help="over all replicas together (default: the recipe's, from 8 to 128)",
    )
    train.add_argument(
        "--learning-rate",
        type=_real_number("above 0", lambda x: 0 < x < math.inf),
        metavar="RATE",
        help="at its peak, after the warm-up (default: the recipe's, such as 0.007)",
    )
    train.add_argument(
        "--patience",
        type=_whole_number(1),
        metavar="N",
        help="stop after N epochs without a gain on validation images, and keep the best",
    )
    for flag, choices in {"--strategy": STRATEGIES, "--precision": PRECISIONS}.items():
        train.add_argument(
            flag,
            default=choices[0],
            choices=choices,
            metavar="NAME",
            help=f"{', '.join(choices)} (default: %(default)s)",
        )
    train.add_argument(
        "--seed",
        type=_whole_number(0, 2**31 - 1),
        default=0,
        metavar="N",
        help="seeds the splits, the weights and the batches (default: %(default)s)",
    )


def _add_label_flags(command: Any) -> None:
    command.add_argument(
        "--labels",
        nargs="+",
        type=Path,
        metavar="FILE.csv",
        help="names images under --data, and gives one label or several (cat|dog) for each",
    )
    command.add_argument(
        "--label-columns", nargs="+", metavar="NAME", help="in --labels, if that is ambiguous"
    )
    command.add_argument("--file-column", metavar="NAME", help="likewise, that of the file names")
    command.add_argument(
        "--masks",
        nargs="+",
        metavar="PATTERN",
        help="the name of the masks' folders, or a pattern for their files, if that is ambiguous",
    )
    command.add_argument(
        "--classes",
        nargs="+",
        metavar="VALUE=NAME",
        help="names each value in the masks, as in 0=road '#ff0000=car' (default: the values)",
    )
    command.add_argument(
        "--void",
        nargs="+",
        metavar="VALUE",
        help="of pixels that have no label (default: 255, if the others are small indices)",
    )
    _add_columns_flag(command)


def _add_columns_flag(command: Any) -> None:
    command.add_argument(
        "--columns",
        nargs="+",
        metavar="NAME",
        help="the headings or numbers of a signal's channels (default: all but a time or a label)",
    )


def _add_normal_flag(command: Any) -> None:
    command.add_argument(
        "--normal",
        nargs="+",
        metavar="CLASS",
        help="for anomalies, the classes without a defect (default: the one called good or normal)",
    )


def _add_evaluate(commands: Any) -> Any:
    evaluate = _add_model_command(commands, "evaluate", "measure a model on labelled data")
    evaluate.add_argument("--data", required=True, metavar="NAME_OR_PATH", help="as for train")
    _add_label_flags(evaluate)
    _add_normal_flag(evaluate)
    evaluate.add_argument(
        "--split",
        choices=("test", "val", "train", "all"),
        help="(default: the test images, or all if the data has no such split)",
    )
    return evaluate


def _add_predict(commands: Any) -> Any:
    predict = _add_model_command(
        commands, "predict", "name the class of each image or series, or write masks"
    )
    predict.add_argument(
        "files",
        type=Path,
        nargs="+",
        metavar="FILES_OR_FOLDER",
        help="image files, folders of them, or an array in a .npy or .npz file; for signals, CSV "
        "files too",
    )
    predict.add_argument(
        "--top", type=_whole_number(1), metavar="N", help="give the N best classes of each image"
    )
    predict.add_argument(
        "--min-score",
        type=_real_number("from 0 to 1", lambda x: 0 <= x <= 1),
        metavar="SCORE",
        help='answer "unsure" below it; train suggests a value',
    )
    predict.add_argument(
        "--heat-maps", type=Path, metavar="DIR", help="for anomalies, also draw where they are"
    )
    predict.add_argument(
        "--out", type=Path, metavar="DIR", help="for a segmenter's masks (default: predicted)"
    )
    _add_columns_flag(predict)
    return predict


def _add_model_command(commands: Any, name: str, purpose: str) -> Any:
    command = commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.")
    command.add_argument(
        "model",
        type=Path,
        metavar="MODEL",
        help="a folder that train wrote, or a .keras or .tflite file",
    )
    command.add_argument(
        "--format", choices=("table", "csv", "json"), default="table", help="(default: %(default)s)"
    )
    _add_description_flags(command)
    return command


def _add_description_flags(command: Any) -> None:
    command.add_argument("--class-names", nargs="+", metavar="NAME", help="(default: the model's)")
    _add_scale_flags(command, "the model", "1/255, as train uses")


def _add_scale_flags(command: Any, taker: str, default: str) -> None:
    command.add_argument(
        "--input-scale",
        type=_real_number("above 0", lambda x: 0 < x < math.inf),
        metavar="X",
        help=f"{taker} takes pixels of 0..255 times X, plus Y (default: {default})",
    )
    command.add_argument(
        "--input-offset",
        type=_real_number("that is finite", math.isfinite),
        metavar="Y",
        help="(default: 0)",
    )


def _add_export(commands: Any) -> Any:
    export = commands.add_parser(
        "export",
        help="convert a saved model to a verified TFLite file",
        description="Convert a saved model to TFLite, and compare the file with it.",
    )
    export.add_argument("model", type=Path, help="a .keras file, or a folder that train wrote")
    export.add_argument(
        "output", type=Path, nargs="?", help="the file to write (default: beside the model)"
    )
    export.add_argument(
        "--quantization",
        default=MODES[0],
        choices=MODES,
        metavar="MODE",
        help=f"{', '.join(MODES)} (default: %(default)s)",
    )
    export.add_argument(
        "--data",
        metavar="NAME_OR_PATH",
        help="to calibrate and compare on, which integer modes need: what train takes, or the "
        "model's inputs in a .npy or .npz file",
    )
    _add_label_flags(export)
    export.add_argument(
        "--batch-size",
        type=lambda text: None if text == "dynamic" else _whole_number(1)(text),
        default=1,
        metavar="N",
        help='a number, or "dynamic" (default: %(default)s)',
    )
    export.add_argument(
        "--float-routing", action="store_true", help="keep routing in float in an integer mode"
    )
    export.add_argument(
        "--min-agreement",
        type=float,
        metavar="SHARE",
        help="with Keras, from 0 to 1 (default: 0.99)",
    )
    _add_description_flags(export)
    export.add_argument(
        "--pixel-input",
        action="store_true",
        help="take raw uint8 pixels, and scale them inside the file",
    )
    export.add_argument(
        "--target",
        metavar="NAME",
        help="also compile for an NPU (ethos-u55, ethos-u65, ethos-u85, or with the number of "
        "multipliers, as ethos-u55-256), or check in TFLite Micro (micro)",
    )
    export.add_argument(
        "--max-memory",
        type=_whole_number(1),
        metavar="BYTES",
        help="the SRAM or arena that the target may use",
    )
    export.add_argument(
        "--c-header", type=Path, metavar="FILE", help="also write a C array for TFLite Micro"
    )
    export.add_argument("--overwrite", action="store_true", help="replace earlier files")
    return export


def _version() -> str:
    try:
        return importlib.metadata.version("keras-capsules")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _whole_number(least: int, most: float = math.inf) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if text.isdecimal() and least <= int(text) <= most:
            return int(text)
        allowed = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise argparse.ArgumentTypeError(f"must be a whole number {allowed}, not {text!r}")

    return parse


def _real_number(allowed: str, is_allowed: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if is_allowed(float(text)):
                return float(text)
        raise argparse.ArgumentTypeError(f"must be a number {allowed}, not {text!r}")

    return parse


def _image_size(text: str) -> tuple[int, int]:
    if not (sides := re.fullmatch(r"([1-9]\d*)(?:[xX,]([1-9]\d*))?", text)):
        raise argparse.ArgumentTypeError(
            f"must be like 32, or 32x48 for a wide image, not {text!r}"
        )
    return int(sides[1]), int(sides[2] or sides[1])
