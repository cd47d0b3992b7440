"""Times ConvCapsule2D and DeepCapsConv beside plain versions, and checks how they scale.

    python -m benchmarks.conv_routing

Prints Markdown tables. Leave the machine otherwise idle.
"""

import argparse
from dataclasses import replace

from benchmarks.measure import Job
from benchmarks.table import add_table_arguments, print_table

_LAYERS = {"conv": "ConvCapsule2D", "deepcaps": "DeepCapsConv"}


def comparison(base: Job, name: str) -> dict[str, Job]:
    plain = replace(base, layer=f"plain_{base.layer}")
    return {
        f"**{name}**": base,
        "With stock ops": replace(base, kernels=False),
        "Plain": plain,
        "Plain, XLA": replace(plain, xla=True),
        "10x the batch": replace(base, batch=10 * base.batch),
        "16x the positions": replace(base, side=4 * base.side),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_table_arguments(parser, tables=list(_LAYERS))
    arguments = parser.parse_args()

    base = Job(batch=16, side=8, children=32, child_dim=8, parents=32, dim=8)
    if arguments.quick:
        base = replace(base, batch=2, side=2, children=2, parents=2, seconds=0.05)
    print(
        f"{base.children}x{base.child_dim} to {base.parents}x{base.dim} on a {base.side}x"
        f"{base.side} grid, 3x3 same, batch {base.batch}, three iterations, float32."
    )
    for key, name in _LAYERS.items():
        if arguments.only in (None, key):
            print_table(name, comparison(replace(base, layer=key), name), arguments.rounds)


if __name__ == "__main__":
    main()
