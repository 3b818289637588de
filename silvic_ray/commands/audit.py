"""`silvic-ray verify`: compare a published output with its manifest, its model and its input."""

import datetime as dt
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import pyarrow as pa

from silvic_ray.errors import CheckError, InputError, ModelError
from silvic_ray.job.input import Input, find_input
from silvic_ray.job.output import find_night, table_of
from silvic_ray.job.prepare import bind_models, identity_for, load_model, load_whole_model
from silvic_ray.model import model_bytes, model_uri
from silvic_ray.model.forest import Forest
from silvic_ray.model.native import load_native
from silvic_ray.report import words
from silvic_ray.scoring.library_verifier import LibraryVerifier
from silvic_ray.scoring.models import JointVerifier, joint_request
from silvic_ray.scoring.verifier import Verifier
from silvic_ray.sinks.folder.contents import Contents
from silvic_ray.sinks.folder.names import MANIFEST, PAGE, REPORT, SUCCESS, is_read_as_data
from silvic_ray.sinks.parquet import count_rows
from silvic_ray.sinks.staging import faults_of
from silvic_ray.sources.pieces import InputFile
from silvic_ray.spec import Job
from silvic_ray.state.records import Manifest, Receipt, sha256
from silvic_ray.storage import Location
from silvic_ray.verify.sample import draw_rows, generator
from silvic_ray.worker.recheck import Rechecker

_MOST_FAULTS_SHOWN = 20
_SCORE_AGAIN = "run its job again with --overwrite"
_SCORE_AFRESH = "delete the output and score again"


def audit(
    output: str,
    *,
    model: str | Mapping[str, str] | None,
    date: dt.date | None,
    trust_model: bool,
    against_library: bool,
    storage: Mapping[str, Any],
    rows: int,
    shards: int,
    seed: int,
) -> Iterator[str]:
    """Yield a line for each check that passes, and raise at the first that fails.

    About `rows` rows are scored again, drawn from at most `shards` shards.
    """
    place = find_night(output, storage, date, MANIFEST)
    contents = Contents.scan(place)
    manifest = _manifest(contents)
    yield _check_files(contents, manifest)
    if table := table_of(manifest, storage):
        if not table.holds(place, [part for receipt in manifest.shards for part in receipt.parts]):
            raise CheckError(f"{table.table.uri} has other rows than {place}; {_SCORE_AGAIN}")
        yield f"Table: this night's partitions of {table.table.uri} hold just these rows"

    job = _job(place, manifest, model, {"storage": storage, "trust_model": trust_model})
    each = job.each_model()
    forests = [_forest(own, name, place, manifest) for name, own in each.items()]
    for forest in forests:
        yield f"Model: {forest.fingerprint[:12]} is the one that made these scores"

    scored = {piece.file for receipt in manifest.shards for piece in receipt.shard.pieces}
    try:
        source, files = find_input(job, place)
    except InputError as error:
        raise InputError(f"{place} cannot be scored again without its input: {error}") from None
    present = set(files)
    unchanged = [
        receipt
        for receipt in manifest.shards
        if receipt.rows and all(piece.file in present for piece in receipt.shard.pieces)
    ]
    if unchanged:
        models = bind_models(job, forests, Input(source, sorted(scored & present)))
        identity = identity_for(job, forests, manifest.options.get("in_path", {}))
        verifier = JointVerifier.of(models, forests, identity, 1.0)
        libraries = (
            list(map(_with_library, verifier.verifiers, each.values())) if against_library else []
        )
        verifier = replace(verifier, verifiers=libraries or verifier.verifiers)
        rechecker = Rechecker(
            verifier, source, joint_request(models, forests, job.keep), place, seed
        )
        chosen = [unchanged[i] for i in draw_rows(generator("audit", seed), len(unchanged), shards)]
        checked = _check_scores(rechecker, chosen, rows)
        yield (
            f"Scores: {checked:,} of {words.count(manifest.rows, 'row')}, from {len(chosen):,} of "
            f"{words.count(len(manifest.shards), 'shard')}, match the reference (seed {seed})"
        )
        for library in libraries:
            yield (
                f"Library: {library.forest.format} agrees with the reference on those rows; "
                f"the largest difference is {max(library.largest_differences):.2g}"
            )
    _check_inputs(place, scored, present)
    yield f"Input: {words.count(len(scored), 'file')}, unchanged"


def _with_library(verifier: Verifier, job: Job) -> LibraryVerifier:
    whole = load_whole_model(job)
    native = load_native(model_bytes(job.model, job.storage), whole, job.trust_model)
    if job.iterations and not native.gives_raw_scores:
        raise InputError("scikit-learn cannot stop at --iterations, so leave --against-library out")
    own = {field.name: getattr(verifier, field.name) for field in fields(verifier)}
    own["forest"] = whole
    return LibraryVerifier(**own, native=native)


def _check_scores(rechecker: Rechecker, receipts: Sequence[Receipt], rows: int) -> int:
    total = sum(receipt.rows for receipt in receipts)
    try:
        return sum(rechecker.recheck(r, -(-rows * r.rows // total)).rows_verified for r in receipts)
    except CheckError as error:
        raise error.reworded(f"{error}; {_SCORE_AFRESH}") from None


def _refuse(headline: str, faults: Sequence[str], remedy: str) -> None:
    if faults:
        lines = [words.printable(fault) for fault in faults[:_MOST_FAULTS_SHOWN]]
        if more := len(faults) - len(lines):
            lines.append(f"and {more:,} more")
        raise CheckError("\n  ".join([f"{headline}; {remedy}", *lines]))


def _manifest(contents: Contents) -> Manifest:
    if contents.manifest:
        return contents.manifest
    if {REPORT, PAGE} <= contents.listing.keys() or (
        contents.parts and SUCCESS in contents.listing
    ):
        state = "damaged" if MANIFEST in contents.listing else "missing"
        raise CheckError(f"{contents.output / MANIFEST} is {state}; restore it, or {_SCORE_AGAIN}")
    raise InputError(
        f"{contents.output}: there is no published output of silvic-ray here; "
        "check the path, or let its job finish"
    )


def _check_files(contents: Contents, manifest: Manifest) -> str:
    place, listing, parts = contents.output, contents.listing, manifest.files
    listed = Counter(part.name for part in parts)
    faults = [] if SUCCESS in listing else [f"{SUCCESS} is missing, so nothing here counts"]
    faults += filter(None, faults_of(place, listing, parts))
    faults += [f"{name} is listed {count} times" for name, count in listed.items() if count > 1]
    others = sorted({*contents.foreign, *contents.parts} - listed.keys())
    faults += [
        f"{name} is extra" for name in others if is_read_as_data(name) or name in contents.parts
    ]
    for name, digest in manifest.reports.items():
        if name not in listing:
            faults.append(f"{name} is missing")
        elif sha256((place / name).read()) != digest:
            faults.append(f"{name} was altered: its SHA-256 differs")
    faults += _row_count_faults(contents, manifest)
    remedy = f"move away any extra file, and restore the others or {_SCORE_AGAIN}"
    _refuse(f"{place} does not match its manifest", faults, remedy)
    rows = words.count(manifest.rows, "row")
    return f"Files: {len(parts):,} in the manifest, none missing, altered or extra, with {rows}"


def _row_count_faults(contents: Contents, manifest: Manifest) -> list[str]:
    """Count the rows that a reader of the folder would see, from the files' own footers."""

    def rows_of(name: str) -> int | str:
        try:
            with (contents.output / name).open() as (file, _):
                return count_rows(file)
        except (pa.ArrowException, OSError) as error:
            return f"{name} is not Parquet ({str(error).strip()})"

    names = [name for name in contents.listing if name.endswith(".parquet")]
    counts = dict(zip(names, contents.output.map(rows_of, names)))
    faults = [count for count in counts.values() if isinstance(count, str)]
    for part in manifest.files:
        if isinstance(count := counts.get(part.name), int) and count != part.rows:
            faults.append(f"{part.name} has {count:,} rows, not {part.rows:,}")
    if (seen := sum(c for c in counts.values() if isinstance(c, int))) != manifest.rows:
        faults.append(f"a reader would see {seen:,} of its {manifest.rows:,} rows")
    return faults


def _job(
    place: Location,
    manifest: Manifest,
    model: str | Mapping[str, str] | None,
    more: Mapping[str, Any],
) -> Job:
    """`model` is the user's: a URI for a lone model, or else some models' URIs by name."""
    try:
        options = {
            n: v
            for n, v in manifest.options.items()
            if n not in ("in_path", "table", "output_format", "night_mark")
        }
        models = options.pop("models", {})
        each = {name: models[name] for name in options.pop("order", ())} or {"": options}
        if isinstance(model, str):
            model = {"": model} if "" in each else dict([model.partition("=")[::2]])
        if unknown := set(model or ()) - set(each):
            form = "--model URI" if "" in each else f"--model NAME=URI, for {' or '.join(each)}"
            raise ModelError(f"{place} has no model named {min(unknown)!r}; give {form}")
        for name, own in each.items():
            each[name] = own = {
                n: v for n, v in own.items() if n not in ("extras_digest", "fingerprint")
            }
            own |= {"model": model[name]} if model and name in model else {}
            if "model" in own and own["model"] is None:
                raise ModelError(
                    f"{place} was scored by a model in memory; save it, and name it with --model"
                )
            if own.get("missing") is not None:
                own["missing"] = float(own["missing"])
        return Job.parse(
            (each.get("") or options | {"models": each}) | {"output": str(place), **more}
        )
    except ModelError:
        raise
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise CheckError(f"{place / MANIFEST} is damaged ({error}); {_SCORE_AGAIN}") from None


def _forest(job: Job, name: str, place: Location, manifest: Manifest) -> Forest:
    stored = manifest.options["models"][name] if name else manifest.options
    fingerprint = stored.get("fingerprint") if name else manifest.model_fingerprint
    remedy = f"name the model that scored {place} with --model"
    try:
        forest = load_model(job)
    except InputError as error:
        raise ModelError(f"{error}, or {remedy}") from None
    if forest.fingerprint != fingerprint:
        raise ModelError(
            f"{model_uri(job.model, job.storage)} is a different model: its fingerprint is "
            f"{forest.fingerprint[:12]}, not {str(fingerprint)[:12]}; {remedy}"
        )
    if forest.extras_digest != stored.get("extras_digest"):
        raise ModelError(
            f"{model_uri(job.model, job.storage)} gives the same scores, but has other "
            f"covers, float64 values or leaf numbers; {remedy}"
        )
    return forest


def _check_inputs(place: Location, scored: set[InputFile], present: set[InputFile]) -> None:
    then, now = ({file.uri for file in files} for files in (scored, present))
    faults = [
        f"{uri} {'is new' if uri not in then else 'was rewritten' if uri in now else 'is gone'}"
        for uri in sorted({file.uri for file in scored ^ present})
    ]
    _refuse(f"the input has changed since {place} was scored", faults, "score it with --overwrite")
