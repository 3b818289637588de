"""The command line: arguments to calls, errors to exit codes."""

import logging
import secrets
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

import click

from silvic_ray.errors import InputError, SilvicError


def _read_config(context: click.Context, _: click.Parameter, path: str | None) -> dict[str, Any]:
    """Read the job file once, as it may be a pipe, and tell `main` which secrets to hide."""
    from silvic_ray.spec import read_job_file

    job_file: dict[str, Any] = context.ensure_object(dict)
    job_file |= read_job_file(path) if path else {}
    if "config" in job_file:
        raise InputError(f"{path}: a job file cannot name another; drop `config` from it")
    return job_file


_CONFIG = click.option(
    "--config",
    "job_file",
    callback=_read_config,
    metavar="FILE",
    envvar="SILVIC_RAY_CONFIG",
    show_envvar=True,
    help="A TOML job file. Flags override it; only `score` reads more than its storage options.",
)
_ADDRESS = click.option("--address", metavar="RAY", help="A Ray cluster to join.")
_COUNT: dict[str, Any] = {"type": click.IntRange(1), "metavar": "N", "show_default": True}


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
def score(job_file: dict[str, Any], **flags: Any) -> None:
    """Score files into a folder of verified Parquet. Run it again to resume."""
    from silvic_ray.pipeline import run

    result = run.score(**job_file | {name: v for name, v in flags.items() if v is not None})
    if "shards_to_score" in result:
        for name, value in result.items():
            shown = ", ".join(value) if isinstance(value, list) else value
            click.echo(f"{name.replace('_', ' '):<16}{shown:{',' * isinstance(value, int)}}")


@commands.command()
@click.argument("model")
@_CONFIG
def inspect(model: str, job_file: dict[str, Any]) -> None:
    """Show a model, the columns that it expects, and its devices."""
    from silvic_ray.inspection import describe_model
    from silvic_ray.model import load_forest

    click.echo(describe_model(load_forest(model, storage=_storage(job_file))))


@commands.command()
@click.argument("output")
@click.option("--model", metavar="URI", help="The model, if it has moved or was an object.")
@click.option("--rows", default=10_000, help="Rows to score again.", **_COUNT)
@click.option("--shards", default=8, help="The most shards to draw them from.", **_COUNT)
@click.option("--seed", type=int, help="Repeats an earlier sample (default: a fresh one).")
@_CONFIG
def verify(
    output: str,
    model: str | None,
    rows: int,
    shards: int,
    seed: int | None,
    job_file: dict[str, Any],
) -> None:
    """Audit an output's files, and score a fresh sample again."""
    from silvic_ray.audit import audit

    storage = _storage(job_file)
    seed = secrets.randbits(32) if seed is None else seed
    for line in audit(output, model=model, storage=storage, rows=rows, shards=shards, seed=seed):
        click.echo(line)


@commands.command()
@_ADDRESS
def devices(address: str | None) -> None:
    """List and test the devices of this machine or a cluster."""
    from silvic_ray import inspection
    from silvic_ray.engines import named_cluster

    cluster = named_cluster(address)
    offers = inspection.cluster_offers(cluster) if cluster else inspection.local_offers()
    click.echo(inspection.describe_offers(offers))
    inspection.refuse_faulty(offers)


def _storage(job_file: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The job file's storage options, checked as a job's are."""
    from silvic_ray.spec import Scoring

    return Scoring.parse({"model": "", "storage": job_file.get("storage")}).storage


def _fail(message: str, exit_code: int) -> NoReturn:
    click.echo(f"Error: {message}", err=True)
    sys.exit(exit_code)


def main(arguments: Sequence[str] | None = None) -> None:
    handler = logging.StreamHandler()
    logger = logging.getLogger("silvic_ray")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    job_file: dict[str, Any] = {}
    try:
        commands.main(arguments, "silvic-ray", standalone_mode=False, obj=job_file)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except SilvicError as error:
        _fail(str(error), error.exit_code)
    except (click.Abort, SystemExit) as error:
        if isinstance(error.__context__, BrokenPipeError):
            raise  # A reader such as `head` has seen enough.
        _fail("the run was stopped; run the same command again to resume", 1)
    except Exception:
        from silvic_ray.storage import redact

        trace = redact(traceback.format_exc(), job_file.get("storage"))
        _fail(f"this is a fault in silvic-ray; please report it\n{trace}", 1)
