"""Time silvic-ray beside its peers in one run: `python -m benchmarks [SUITE ...]`."""

import os
from importlib import import_module
from pathlib import Path

import click

from benchmarks.measure import print_tables

# `scale` measures this process's memory, so it comes first.
SUITES = (
    "scale",
    "lake",
    "forests",
    "interfaces",
    "jobs",
    "reasons",
    "shipped",
    "tables",
    "gate",
    "startup",
    "memory",
)


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(SUITES))
@click.option("--only", default="", help="Only the cases whose names hold this.")
@click.option("--seed", default=0, help="Draws the fresh shapes of forest.")
@click.option("--chart", type=click.Path(path_type=Path), help="Draw the ratios in this file.")
def main(suites: tuple[str, ...], only: str, seed: int, chart: Path | None) -> None:
    """Each suite prints a Markdown table. By default all run."""
    os.environ |= {"OMP_NUM_THREADS": "1", "AWS_EC2_METADATA_DISABLED": "true"}
    results = {}
    for name in suites or SUITES:
        click.echo(f"\n## {name}")
        results[name] = print_tables(import_module(f"benchmarks.suites.{name}").run(only, seed))
    if chart:
        import_module("benchmarks.chart").draw(results, chart)


main()
