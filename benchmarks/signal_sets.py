"""Turns a set of the UEA archive into the folders of CSV files that its results were measured on.

python -m benchmarks.signal_sets PATH/TO/BasicMotions motions  # has BasicMotions_TRAIN.ts
"""

import argparse
from pathlib import Path

import numpy as np


def write_split(source: Path, out: Path) -> None:
    """After its header, a .ts file has a line for each series: the channels, and then a label."""
    lines = (each.strip() for each in source.read_text("utf-8").splitlines())
    for number, line in enumerate(each for each in lines if each and each[0] not in "#@%"):
        *channels, label = line.split(":")
        (out / label).mkdir(parents=True, exist_ok=True)
        values = np.array([each.split(",") for each in channels])
        np.savetxt(out / label / f"{number}.csv", values.T, "%s", ",")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    for split in ("train", "test"):
        name = f"{arguments.source.resolve().name}_{split.upper()}.ts"
        write_split(arguments.source / name, arguments.out / split)


if __name__ == "__main__":
    main()
