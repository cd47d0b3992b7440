"""The commands behind `keras-capsules`. Their arguments are parsed in the launcher."""

import argparse
import os
import sys
import warnings

from _keras_capsules_exits import memory_message
from keras_capsules._common.arguments import naming_flags
from keras_capsules._common.text import printable
from keras_capsules.cli._evaluate import evaluate
from keras_capsules.cli._export import export
from keras_capsules.cli._predict import predict
from keras_capsules.cli._train import train

__all__: list[str] = []

_COMMANDS = {"train": train, "evaluate": evaluate, "predict": predict, "export": export}
# The flags that stand for the library's arguments in its errors and warnings.
_FLAGS = {
    "name_or_path": "--data",
    "folder": "--data",
    "path": "--data",
    "calibration_data": "--data",
    "verification_data": "--data",
    "verification_labels": "the labels of --data",
    "batch_size": "--batch-size",
    "class_names": "--class-names",
    "backbone": "--backbone",
    "augment": "--augment",
    "classes": "--classes",
    "columns": "--columns",
    "masks": "--masks",
    "patch_size": "--patch-size",
    "void": "--void",
    "balance": "--balance",
    "file_column": "--file-column",
    "label_columns": "--label-columns",
    "labels": "--labels",
    "float_routing": "--float-routing",
    "image_size": "--image-size",
    "input_offset": "--input-offset",
    "input_scale": "--input-scale",
    "max_memory": "--max-memory",
    "pixel_input": "--pixel-input",
    "target": "--target",
    "min_agreement": "--min-agreement",
    "quantization": "--quantization",
}


def run(arguments: argparse.Namespace) -> int:
    """Runs a parsed command. Bad input ends in a message, not a traceback."""
    usual_format = warnings.formatwarning
    warnings.formatwarning = lambda message, *place: usual_format(_printable_lines(message), *place)
    try:
        with naming_flags(_FLAGS):
            _COMMANDS[arguments.command](arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # A reader such as `head` closed the pipe, and Python's flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        lack_of_memory = memory_message(error)
        if arguments.verbose or not (lack_of_memory or isinstance(error, OSError | ValueError)):
            raise
        print(
            f"keras-capsules: error: {lack_of_memory or _printable_lines(error)}", file=sys.stderr
        )
        return 1
    finally:
        warnings.formatwarning = usual_format
    return 0


def _printable_lines(problem: object) -> str:
    return "\n".join(map(printable, str(problem).split("\n")))
