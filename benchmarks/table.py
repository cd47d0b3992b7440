"""Measures several jobs, and prints them as a Markdown table."""

import argparse
import dataclasses
import os
import statistics
import sys

from benchmarks.limit import least_ms
from benchmarks.measure import Job, Measurement, measure

_HEADER = (
    "| Layer | Forward, ms | Training step, ms | Step ÷ first row | Peak, MB "
    "| Build and first step, s | Share of the limit |\n|---|--:|--:|--:|--:|--:|--:|"
)


def add_table_arguments(parser: argparse.ArgumentParser, tables: list[str]) -> None:
    parser.add_argument(
        "--rounds", type=int, choices=range(1, 10), default=3, help="processes for each row"
    )
    parser.add_argument("--only", choices=tables, help="print one table")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to try it out")


def print_table(title: str, jobs: dict[str, Job], rounds: int) -> None:
    if os.environ.get("KERAS_BACKEND") == "jax":
        # JAX always compiles with XLA, so these rows would repeat.
        jobs = {name: job for name, job in jobs.items() if not job.xla}
    # Taking turns spreads any drift in the machine's speed over all rows.
    results = [[measure(job) for job in jobs.values()] for _ in range(rounds)]
    medians = [
        Measurement(*map(statistics.median, zip(*map(dataclasses.astuple, row), strict=True)))
        for row in zip(*results, strict=True)
    ]
    print(f"\n### {title}\n\n{_HEADER}")
    for (name, job), each in zip(jobs.items(), medians, strict=True):
        least = least_ms(job)
        share = "" if least is None else f"{least / each.step_ms:.0%}"
        print(
            f"| {name} | {_rounded(each.forward_ms)} | {_rounded(each.step_ms)} "
            f"| {each.step_ms / medians[0].step_ms:.1f} | {each.peak_mb:.0f} "
            f"| {each.first_step_s:.1f} | {share} |"
        )
    sys.stdout.flush()


def _rounded(milliseconds: float) -> str:
    return f"{milliseconds:.{1 if milliseconds >= 10 else 2}f}"
