"""The commands behind `keras-capsules`. Their arguments are parsed in the launcher."""

import argparse
import sys

from keras_capsules.cli._train import train

__all__: list[str] = []

_COMMANDS = {"train": train}


def run(arguments: argparse.Namespace) -> int:
    """Runs a parsed command. Bad input ends in a message, not a traceback."""
    try:
        _COMMANDS[arguments.command](arguments)
    except (OSError, ValueError) as error:
        if arguments.verbose:
            raise
        message = str(error).replace("`name_or_path`", "--data").replace("name_or_path=", "")
        print(f"keras-capsules: error: {message}", file=sys.stderr)
        return 1
    return 0
