"""Starts the `keras-capsules` command.

This module is outside the package because importing Keras takes seconds, writes to the
terminal and reads the environment. Arguments and settings come first.
"""

import argparse
import functools
import logging
import math
import os
import platform
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

MODELS = ("compact_capsnet", "capsnet", "efficient_capsnet", "deepcaps")


def main() -> int:
    """Runs the command in `sys.argv` and returns its exit status."""
    try:
        arguments = prepare()
        from keras_capsules.cli import run

        return run(arguments)
    except KeyboardInterrupt:
        print("\nkeras-capsules: interrupted", file=sys.stderr)
        return 130


@functools.cache
def prepare() -> argparse.Namespace:
    """Parses `sys.argv` and sets up the process. Must come before Keras is imported."""
    arguments = build_parser().parse_args()
    os.environ["KERAS_BACKEND"] = "tensorflow"
    if platform.machine() in ("x86_64", "AMD64"):
        # TensorFlow leaves its faster kernels off on some processors that can run them.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    if not arguments.verbose:
        _silence_frameworks()
    return arguments


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="keras-capsules", description="Capsule networks for Keras 3."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    train = commands.add_parser(
        "train",
        help="train a capsule network and export it to int8 TFLite",
        description="Train a capsule network, and write model.keras, an int8 "
        "model.tflite and results.json.",
    )
    train.add_argument(
        "--data",
        default="digits",
        metavar="NAME_OR_PATH",
        help="digits (the default; needs no download), mnist, fashion-mnist, cifar10, "
        "or a folder of IDX files",
    )
    train.add_argument(
        "--model",
        default=MODELS[0],
        choices=MODELS,
        metavar="NAME",
        help=f"{', '.join(MODELS)} (default: %(default)s)",
    )
    train.add_argument(
        "--epochs",
        type=_whole_number(1),
        metavar="N",
        help="passes over the training images (default: more for fewer images)",
    )
    train.add_argument(
        "--seed",
        type=_whole_number(0, 2**31 - 1),
        default=0,
        metavar="N",
        help="seeds the weights and the order of batches (default: %(default)s)",
    )
    train.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="where to write (default: a new numbered folder under runs/)",
    )
    train.add_argument("--overwrite", action="store_true", help="replace an earlier run in --out")
    train.add_argument("--verbose", action="store_true", help="show framework logs and tracebacks")
    return parser


def _whole_number(least: int, most: float = math.inf) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if text.isdecimal() and least <= int(text) <= most:
            return int(text)
        allowed = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise argparse.ArgumentTypeError(f"must be a whole number {allowed}, not {text!r}")

    return parse


def _silence_frameworks() -> None:
    """Discards what native code writes to standard error, and keeps what Python does."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module=r"(absl|keras|tensorflow)\b")
    warnings.formatwarning = lambda message, *_, **__: f"keras-capsules: warning: {message}\n"
    # Some of TensorFlow's messages, and LiteRT's, obey no setting.
    sys.stderr.flush()
    sys.stderr = os.fdopen(
        os.dup(2), "w", buffering=1, encoding=sys.stderr.encoding, errors="backslashreplace"
    )
    discard = os.open(os.devnull, os.O_WRONLY)
    os.dup2(discard, 2)
    os.close(discard)
