"""A script that runs a file in TFLite Micro. It has a process to itself, since a kernel can abort.

    python micro_process.py FOLDER ARENA_BYTES

It reads `model.tflite` and `inputs.npz` there, whose arrays are `(runs, *input_shape)` in the order
of the file's inputs. It writes `outputs.npz` likewise, and prints the smallest arena that serves.
"""

import bisect
import os
import sys
from pathlib import Path

import numpy as np

_KIB = 1024


def main(folder: Path, arena_bytes: int) -> None:
    from tflite_micro import runtime

    content = (folder / "model.tflite").read_bytes()
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=arena_bytes)
    num_outputs = len(runtime.convert_bytearray_to_object(content).subgraphs[0].outputs)
    outputs = []
    for inputs in zip(*np.load(folder / "inputs.npz").values(), strict=True):
        for place, values in enumerate(inputs):
            interpreter.set_input(np.ascontiguousarray(values), place)
        interpreter.invoke()
        outputs.append([interpreter.get_output(place).copy() for place in range(num_outputs)])
    np.savez(folder / "outputs.npz", *map(np.concatenate, zip(*outputs, strict=True)))

    def serves(kibibytes: int) -> bool:
        # Some kernels do not check their allocations, so a trial can crash.
        if not (child := os.fork()):
            try:
                runtime.Interpreter.from_bytes(content, arena_size=kibibytes * _KIB)
            except RuntimeError:
                os._exit(1)
            os._exit(0)
        return os.waitpid(child, 0)[1] == 0

    print(_KIB * bisect.bisect_left(range(arena_bytes // _KIB), True, lo=1, key=serves))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
