"""Starts the `keras-capsules` command.

This module is outside the package because importing Keras takes seconds, writes to the
terminal and reads the environment. Arguments and settings come first.
"""

import argparse
import functools
import importlib.metadata
import importlib.util
import io
import logging
import os
import platform
import sys
import warnings
from pathlib import Path
from typing import Any

from _keras_capsules_exits import hold_back_native_output, memory_message, stopping_at_ctrl_c
from _keras_capsules_flags import BACKENDS, build_parser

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
