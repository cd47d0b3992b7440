"""Starts the `keras-capsules` command.

This module is outside the package because importing Keras takes seconds, writes to the
terminal and reads the environment. Arguments and settings come first.
"""

import argparse
import contextlib
import functools
import importlib.metadata
import importlib.util
import io
import logging
import math
import os
import platform
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from _keras_capsules_exits import hold_back_native_output, memory_message, stopping_at_ctrl_c

MODELS = ("compact_capsnet", "capsnet", "efficient_capsnet", "deepcaps", "compact_cnn")
RECIPES = ("quick", "accurate")
CHANGES = ("shift", "rotate", "zoom", "flip", "brightness", "pixel_shift")
MODES = ("float32", "float16", "dynamic_range", "int8", "int16x8")
STRATEGIES = ("auto", "default", "mirrored", "multi_worker", "tpu")
PRECISIONS = ("float32", "mixed_float16", "mixed_bfloat16")
BACKENDS = ("tensorflow", "jax", "torch")

# JAX finds TPU chips the same way: by Google's vendor number, and these device numbers.
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE, _TPU_CHIPS = "0x1ae0", {"0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def main() -> int:
    """Runs the command in `sys.argv` and returns its exit status."""
    try:
        with stopping_at_ctrl_c():
            arguments = prepare()
            from keras_capsules.cli import run

            return run(arguments)
    except KeyboardInterrupt:
        print("\nkeras-capsules: interrupted", file=sys.stderr)
        return 130


@functools.cache
def prepare() -> argparse.Namespace:
    """Parses `sys.argv` and sets up the process. Must come before Keras is imported."""
    parser = build_parser()
    arguments = parser.parse_args()
    if getattr(arguments, "quantization", "").startswith("int") and arguments.data is None:
        parser.error(f"--quantization {arguments.quantization} needs --data")
    try:
        os.environ["KERAS_BACKEND"] = choose_backend(arguments)
    except ValueError as error:
        parser.error(str(error))
    if platform.machine() in ("x86_64", "AMD64"):
        # TensorFlow leaves its faster kernels off on some processors that can run them.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A class or a file may have a name that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    if not arguments.verbose:
        _silence_frameworks()
    return arguments


def choose_backend(arguments: argparse.Namespace) -> str:
    """Takes the flag, else KERAS_BACKEND, else JAX for a TPU that needs it, else TensorFlow."""
    installed = [each for each in BACKENDS if importlib.util.find_spec(each)]
    if not (asked := arguments.backend or os.environ.get("KERAS_BACKEND")):
        may_use_tpu = getattr(arguments, "strategy", None) in ("auto", "tpu")
        if may_use_tpu and "jax" in installed and _has_tpu_for_jax_alone():
            return "jax"
        asked = next(iter(installed), BACKENDS[0])
    if asked not in BACKENDS:
        raise ValueError(
            f"KERAS_BACKEND must be one of {', '.join(BACKENDS)}, not {asked!r}. Unset it, or "
            "pass --backend"
        )
    if asked not in installed:
        other = f", or pass --backend {installed[0]}" if installed else ""
        raise ValueError(f"the backend {asked} is not installed. Run `pip install {asked}`{other}")
    return asked


def _has_tpu_for_jax_alone() -> bool:
    """Looks only at this machine, because asking JAX would start the TPU and query the network."""
    if _is_installed("tensorflow-tpu") or not importlib.util.find_spec("libtpu"):
        return False
    return bool(os.environ.get("TPU_ACCELERATOR_TYPE")) or any(
        vendor.read_text().strip() == _GOOGLE
        and vendor.with_name("device").read_text().strip() in _TPU_CHIPS
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )


def _is_installed(package: str) -> bool:
    return any(True for _ in importlib.metadata.distributions(name=package))


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="keras-capsules", description="Capsule networks for Keras 3."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {_version()}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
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
    train.add_argument(
        "--data",
        default="digits",
        metavar="NAME_OR_PATH",
        help="digits (the default; needs no download), mnist, fashion-mnist, cifar10, a folder of "
        "class folders, a .npz file, or a folder of IDX, SVHN or smallNORB files",
    )
    train.add_argument(
        "--image-size",
        type=_image_size,
        metavar="SIZE",
        help="a side, or HEIGHTxWIDTH, to stretch images to (default: their own, up to 64 for "
        "image files)",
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
        "--balance", action="store_true", help="train on all classes alike, by repeating rare ones"
    )
    train.add_argument(
        "--validation-split",
        type=_real_number("from 0 to below 1", lambda x: 0 <= x < 1),
        default=0.0,
        metavar="SHARE",
        help="of the training images, to test on after each epoch, if the data has no such split",
    )
    train.add_argument(
        "--model",
        default=MODELS[0],
        choices=MODELS,
        metavar="NAME",
        help=f"{', '.join(MODELS)} (default: %(default)s)",
    )
    train.add_argument(
        "--recipe",
        default=RECIPES[0],
        choices=RECIPES,
        metavar="NAME",
        help="quick (the default), or accurate, which takes a few times as long and is for the "
        "compact models",
    )
    train.add_argument(
        "--decoder",
        action=argparse.BooleanOptionalAction,
        help="also learn to redraw the images (default: on, except for the compact models)",
    )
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
        help="over all replicas together (default: 64, or 128 in the accurate recipe)",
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


def _add_evaluate(commands: Any) -> Any:
    evaluate = _add_model_command(commands, "evaluate", "measure a model on labelled images")
    evaluate.add_argument("--data", required=True, metavar="NAME_OR_PATH", help="as for train")
    evaluate.add_argument(
        "--split",
        choices=("test", "val", "train", "all"),
        help="(default: the test images, or all if the data has no such split)",
    )
    return evaluate


def _add_predict(commands: Any) -> Any:
    predict = _add_model_command(commands, "predict", "name the class of each image")
    predict.add_argument(
        "files",
        type=Path,
        nargs="+",
        metavar="FILES_OR_FOLDER",
        help="image files, folders of them, or an array of images in a .npy or .npz file",
    )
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
    command.add_argument(
        "--input-scale",
        type=_real_number("above 0", lambda x: 0 < x < math.inf),
        metavar="X",
        help="the model takes pixels of 0..255 times X, plus Y (default: 1/255, as train uses)",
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


def _silence_frameworks() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module=r"(absl|jax|keras|tensorflow|torch)\b")
    warnings.formatwarning = lambda message, *_, **__: f"keras-capsules: warning: {message}\n"
    sys.excepthook = _explain_lack_of_memory
    hold_back_native_output()


def _explain_lack_of_memory(kind: type[BaseException], error: BaseException, trace: Any) -> None:
    """Under a tight limit, memory runs out while the frameworks are imported."""
    if message := memory_message(error):
        print(f"keras-capsules: error: {message}", file=sys.stderr)
    else:
        sys.__excepthook__(kind, error, trace)
