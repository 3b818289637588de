"""`--dry-run`: say what a job would do."""

from functools import partial
from typing import Any

from silvic_ray.engines.choose import open_engine
from silvic_ray.job import plan
from silvic_ray.job.baseline import find_baseline
from silvic_ray.job.input import find_input, pinned_snapshot
from silvic_ray.job.opening import open_output, refuse_other_result
from silvic_ray.job.prepare import instructions_for, load_models
from silvic_ray.job.run import describe_data
from silvic_ray.sinks.folder.commit import new_staging
from silvic_ray.sources.cutting import cut_files
from silvic_ray.spec import Job


def plan_job(job: Job) -> dict[str, Any]:
    """Make the checks that come before scoring, and give the plan to print. Writes nothing."""
    job, (folder, table), contents = open_output(job, create=False)
    forests = load_models(job).forests
    find_baseline(job, folder, partial(describe_data, job))
    found = find_input(job, folder, pinned_snapshot(job, contents))
    instructions = instructions_for(job, forests, found, new_staging(folder))
    refuse_other_result(job, contents, table, instructions, found)
    pieces = cut_files(found.files, job.shard_mb)
    reused = plan.intact_receipts(contents, pieces, instructions.key, job.verify_rate)
    shards = plan.shards_to_score(pieces, reused, job.shard_mb)
    with open_engine(job, forests, instructions, shards) as engine:
        workers = engine.describe()
    snapshot = found.source.snapshot
    # An Iceberg table that does not exist yet has only the name that the user gave.
    output = job.output if job.table_format else str(folder)
    return {
        "model": "; ".join(f"{f.format} {f.objective}, {f.tree_count:,} trees" for f in forests),
        "input": found.source.uri + (f", snapshot {snapshot.id}" if snapshot else ""),
        "files": len(found.files),
        "bytes": sum(file.size for file in found.files),
        "shards_to_score": len(shards),
        "shards_reused": len(reused),
        "workers": workers,
        "output": table.table.uri if table else output,
        "columns": instructions.columns,
    }
