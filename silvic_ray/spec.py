"""The frozen, validated description of a job."""

import datetime as dt
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct

from silvic_ray.devices import RAY_RESOURCES
from silvic_ray.errors import InputError

_DATE = re.compile(r"\{date([+-]\d{1,4})?(?::([^{}]+))?\}")
_LISTS = ("keep", "outputs", "transform", "categories", "features")

Text = Annotated[str, Meta(min_length=1)]


class Scoring(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The options that a job shares with `score_dataset`. docs/options.md explains each."""

    model: Any
    keep: tuple[str, ...] = ()
    device: str = "auto"
    outputs: Annotated[tuple[Literal["score", "raw_score", "class"], ...], Meta(min_length=1)] = (
        "score",
    )
    transform: tuple[str, ...] = ()
    iterations: Annotated[int, Meta(ge=1)] | None = None
    missing: float | None = None
    features: tuple[str, ...] | dict[str, str] | None = None
    categories: tuple[str, ...] | None = None
    verify_rate: Annotated[float, Meta(ge=0, le=1)] = 1e-4
    seed: Annotated[int, Meta(ge=0)] = 0
    wait_for_devices: Annotated[float, Meta(ge=0)] = 0
    max_workers: Annotated[int, Meta(ge=1)] | None = None
    storage: dict[str, dict[str, Any]] = {}

    def __post_init__(self) -> None:
        if self.device != "auto" and not set(self.devices) <= set(RAY_RESOURCES):
            known = ", ".join(RAY_RESOURCES)
            raise ValueError(f"there is no device {self.device!r}; choose auto or from {known}")
        written = [*self.keep, *self.outputs]
        if twice := [name for name in written if written.count(name) > 1]:
            raise ValueError(f"the output would have two columns named {twice[0]!r}; drop one")
        if self.transform and "score" not in self.outputs:
            raise ValueError("a transform changes only `score`; add that to the outputs")

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"  # Storage options may hold secrets.

    @property
    def devices(self) -> tuple[str, ...]:
        """The kinds of device that were named; none for `auto`."""
        names = () if self.device == "auto" else self.device.split(",")
        return tuple(dict.fromkeys(name.strip() for name in names))

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        """Validate options from flags, a job file or keywords. None means "not given"."""
        given = {name: _plain(name, value) for name, value in options.items() if value is not None}
        try:
            return msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            message = re.sub(r"(.*) - at `\$\.(.*)`", r"option `\2`: \1", str(error))
            message = message.replace("Object contains unknown field", "there is no option")
            raise InputError(
                message.replace("Object missing required field", "give the option")
            ) from None


class Job(Scoring, frozen=True, kw_only=True, forbid_unknown_fields=True):
    input: Text
    output: Text
    engine: Literal["auto", "ray", "inline"] = "auto"
    address: Text | None = None
    overwrite: bool = False
    max_bad_rows: Annotated[int, Meta(ge=0)] = 0
    require_success: bool = False
    date: dt.date | None = None
    baseline: Text | None = None
    max_drift: Annotated[float, Meta(ge=0)] | None = None
    shard_mb: Annotated[float, Meta(ge=0.001, le=1e6)] | None = None
    dry_run: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_drift is not None and self.baseline is None:
            raise ValueError("--max-drift needs a --baseline to compare with")
        if self.engine == "inline" and (self.address or len(self.devices) > 1):
            raise ValueError("--engine inline takes one device and no --address; use --engine ray")

    @property
    def is_dated(self) -> bool:
        paths = (self.model, self.input, self.output, self.baseline)
        return any(_DATE.search(path) for path in paths if isinstance(path, str))

    def on(self, date: dt.date | None) -> Self:
        """This job with its date filled in. `baselines` fills in the baseline's."""
        paths = {name: getattr(self, name) for name in ("model", "input", "output")}
        filled = {name: _fill(path, date) for name, path in paths.items() if isinstance(path, str)}
        return msgspec.structs.replace(self, date=date, **filled)

    def baselines(self, days: int) -> list[str]:
        """The baseline of this job's date, then those of the days before it that differ."""
        dates = [self.date and self.date - dt.timedelta(back) for back in range(days)]
        return list(dict.fromkeys(_fill(self.baseline or "", date) for date in dates))


def _fill(path: str, date: dt.date | None) -> str:
    """Replace `{date}`, `{date-1}` and `{date:%Y/%m/%d}`."""
    if unknown := re.search(r"\{[A-Za-z][^{}]*\}", _DATE.sub("", path)):
        raise InputError(f"{unknown[0]} in a path is no placeholder; use {{date}}")
    if date is None:
        return path
    return _DATE.sub(lambda m: format(date + dt.timedelta(int(m[1] or 0)), m[2] or "%F"), path)


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if name not in _LISTS or not isinstance(value, str):
        return value
    items = [item.strip() for item in value.split(",") if item.strip()]
    if name == "features" and items and all("=" in item for item in items):
        return dict(item.split("=", 1) for item in items)
    return items


def read_job_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The options in a TOML job file, whose keys may be spelled as flags are."""
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot read this job file as UTF-8 TOML: {error}") from None
    return {key.replace("-", "_"): value for key, value in table.items()}
