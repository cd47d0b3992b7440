"""Times CapsuleLayer beside two baselines and a peer, and checks how it scales.

    python -m benchmarks.dense_routing --peer PATH/TO/capsulelayers.py

Prints Markdown tables. Leave the machine otherwise idle.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from benchmarks.measure import Job
from benchmarks.table import add_table_arguments, print_table


def own_weights(base: Job, peer: Path | None) -> dict[str, Job]:
    jobs = {"**CapsuleLayer**": base, "With stock ops": replace(base, kernels=False)}
    jobs["With stock ops, XLA"] = replace(base, xla=True)
    rivals = {"Tile and map_fn": "tiled", "Einsum": "einsum"}
    if peer:
        rivals["Peer"] = str(peer)
    for name, layer in rivals.items():
        jobs[name] = replace(base, layer=layer)
        jobs[f"{name}, XLA"] = replace(base, layer=layer, xla=True)
    return jobs


def shared_weights(base: Job) -> dict[str, Job]:
    base = replace(base, share_weights=True)
    return {
        "**CapsuleLayer**": base,
        "With stock ops": replace(base, kernels=False),
        "Einsum": replace(base, layer="einsum"),
        "Einsum, XLA": replace(base, layer="einsum", xla=True),
    }


def batch_size(base: Job, batch: int, peer: Path | None) -> dict[str, Job]:
    jobs = own_weights(replace(base, batch=batch), peer)
    rival = "Peer" if peer else "Einsum"
    # The peer fails on a batch of unknown size.
    return {
        "**CapsuleLayer**": jobs["**CapsuleLayer**"],
        rival: replace(jobs[rival], batch_is_known=True),
    }


def scaling(base: Job) -> dict[str, Job]:
    return {
        "**CapsuleLayer**": base,
        "10x the batch": replace(base, batch=10 * base.batch),
        "10x the children": replace(base, children=10 * base.children),
        "200 classes": replace(base, parents=200),
    }


def peer_file(text: str) -> Path:
    path = Path(text).expanduser().resolve()
    path = path / "capsulelayers.py" if path.is_dir() else path
    if not path.is_file():
        raise argparse.ArgumentTypeError(
            f"must be capsulelayers.py or its folder; '{path}' does not exist"
        )
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--peer",
        type=peer_file,
        help="capsulelayers.py of XifengGuo/CapsNet-Keras, branch tf2.2; it is executed",
    )
    add_table_arguments(
        parser, tables=["own", "1", "16", "512", "shared", "scaling", "shared-scaling"]
    )
    arguments = parser.parse_args()

    base = Job(batch=4, children=16, seconds=0.05) if arguments.quick else Job()
    unknown = replace(base, batch_is_known=False)
    tables = {
        "own": ("Own weights", own_weights(base, arguments.peer)),
        "1": ("Batch 1, of unknown size", batch_size(unknown, 1, arguments.peer)),
        "16": ("Batch 16", batch_size(base, 16, arguments.peer)),
        "512": ("Batch 512", batch_size(base, 512, arguments.peer)),
        "shared": ("Shared weights", shared_weights(base)),
        "scaling": ("Scaling, own weights", scaling(base)),
        "shared-scaling": ("Scaling, shared weights", scaling(replace(base, share_weights=True))),
    }
    print(
        f"{base.children}x{base.child_dim} to {base.parents}x{base.dim}, batch "
        f"{base.batch}, three iterations, float32."
    )
    for key, (title, jobs) in tables.items():
        if arguments.only in (None, key):
            print_table(title, jobs, arguments.rounds)


if __name__ == "__main__":
    main()
