"""The command line: arguments to calls, errors to exit codes."""

import logging
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

import click

from silvic_ray.errors import SilvicError

_CONFIG = click.option(
    "--config",
    metavar="FILE",
    envvar="SILVIC_RAY_CONFIG",
    show_envvar=True,
    help="A TOML job file. Flags override it.",
)
_ADDRESS = click.option("--address", metavar="RAY", help="A Ray cluster to join.")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="silvic-ray")
def commands() -> None:
    """Fast, verified batch scoring of tree ensembles on Ray."""


@commands.command()
@click.option("--model", metavar="URI", help="A LightGBM, XGBoost, CatBoost or skops file.")
@click.option("--input", metavar="URI", help="A file, folder or glob of Parquet, Arrow or CSV.")
@click.option("--output", metavar="URI", help="The folder to write Parquet to.")
@click.option("--keep", metavar="COLUMNS", help="Input columns to copy, such as id,day.")
@click.option("--device", help="auto (default), cpu, cuda, neuron, or several: cuda,neuron.")
@click.option("--engine", type=click.Choice(["auto", "ray", "inline"]), help="inline needs no Ray.")
@_ADDRESS
@click.option("--outputs", metavar="NAMES", help="Some of score (default), raw_score, class.")
@click.option("--transform", metavar="CHAIN", help="Applied after the link, such as expm1,round.")
@click.option("--iterations", type=int, help="Use only the first N boosting rounds.")
@click.option("--features", metavar="COLUMNS", help="All in model order, or FEATURE=COLUMN pairs.")
@click.option("--categories", metavar="COLUMNS", help="Those that were pandas categories.")
@click.option("--missing", type=float, help="A number that meant 'missing' in training.")
@click.option("--verify-rate", type=float, help="The share of rows to verify (default 0.0001).")
@click.option("--seed", type=int, help="Chooses the rows to verify (default 0).")
@click.option("--max-bad-rows", type=int, help="Set up to N bad rows aside (default 0).")
@click.option("--baseline", metavar="URI", help="An earlier output to measure drift from.")
@click.option("--max-drift", type=float, help="Hold the commit above this stability index.")
@click.option("--date", metavar="YYYY-MM-DD", help="Fills {date} in paths (default today, UTC).")
@click.option(
    "--require-success/--no-require-success", default=None, help="Insist on the input's _SUCCESS."
)
@click.option("--overwrite/--no-overwrite", default=None, help="Replace an earlier result.")
@click.option("--wait-for-devices", type=float, metavar="SECONDS", help="Time for an autoscaler.")
@click.option("--max-workers", type=int, help="The most actors of each kind, or inline threads.")
@click.option("--shard-mb", type=float, help="Input per shard (default 8 to 256, by its size).")
@click.option("--dry-run", is_flag=True, default=None, help="Check everything and print the plan.")
@_CONFIG
def score(**options: Any) -> None:
    """Score files into a folder of verified Parquet. Run it again to resume."""
    from silvic_ray.pipeline import run

    result = run.score(**options)
    if "shards_to_score" in result:
        for name, value in result.items():
            shown = ", ".join(value) if isinstance(value, list) else value
            click.echo(f"{name.replace('_', ' '):<16}{shown:{',' * isinstance(value, int)}}")


def _fail(message: str, exit_code: int) -> NoReturn:
    click.echo(f"Error: {message}", err=True)
    sys.exit(exit_code)


def main(arguments: Sequence[str] | None = None) -> None:
    handler = logging.StreamHandler()
    logger = logging.getLogger("silvic_ray")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        commands.main(arguments, "silvic-ray", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except SilvicError as error:
        _fail(str(error), error.exit_code)
    except (click.Abort, SystemExit):
        _fail("the run was stopped; run the same command again to resume", 1)
    except Exception:
        from silvic_ray.storage import redact

        _fail(
            f"this is a fault in silvic-ray; please report it\n{redact(traceback.format_exc())}", 1
        )
