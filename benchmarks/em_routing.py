"""Times MatrixConvCapsule2D beside the textbook form, and the paper's whole network.

    python -m benchmarks.em_routing

Prints Markdown tables. Leave the machine otherwise idle; the last table needs 12 GB.
"""

import argparse
from dataclasses import replace

from benchmarks.measure import Job
from benchmarks.table import add_table_arguments, print_table


def comparison(base: Job) -> dict[str, Job]:
    textbook = replace(base, layer="textbook_em")
    return {
        "**MatrixConvCapsule2D**": base,
        "With stock ops": replace(base, kernels=False),
        "Textbook": textbook,
        "Textbook, XLA": replace(textbook, xla=True),
        "10x the batch": replace(base, batch=10 * base.batch),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_table_arguments(parser, tables=["layer", "network"])
    arguments = parser.parse_args()

    base = Job("matrix", batch=16, side=16, children=8, parents=16)
    network = Job("matrix_capsnet", batch=64, side=32, parents=5)
    if arguments.quick:
        base = replace(base, batch=2, side=5, children=2, parents=2, seconds=0.05)
        network = replace(network, batch=1, side=17, seconds=0.05)
    networks = {"**matrix_capsnet**": network, "With stock ops": replace(network, kernels=False)}
    tables = {
        "layer": (f"Batch {base.batch}", comparison(base)),
        "network": (f"The paper's network, batch {network.batch}", networks),
    }
    print(
        f"{base.children} to {base.parents} types on a {base.side}x{base.side} grid, 3x3 at "
        "stride 2, three iterations, float32."
    )
    for key, (title, jobs) in tables.items():
        if arguments.only in (None, key):
            print_table(title, jobs, arguments.rounds)


if __name__ == "__main__":
    main()
