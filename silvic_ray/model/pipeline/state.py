"""Walk the contents of fitted steps, to hash them and to decide whether they are safe to run."""

import hashlib
import re
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from silvic_ray.errors import ModelError

# The steps in these modules only compute on the numbers that they are given. Others may read
# files, as text vectorizers can, or hand unchecked arrays to compiled code.
_HARMLESS = re.compile(
    r"sklearn\.(preprocessing|impute\._base|compose|pipeline|feature_selection|decomposition"
    r"|calibration|isotonic|frozen)\b"
)
_LIBRARIES = ("sklearn", "numpy", "scipy", "pandas", "builtins", "silvic_ray")
_PICKLE_PROTOCOL = 4


def digest_of(steps: Any) -> str:
    """A digest of fitted steps. Saving them to a file and loading them again does not change it."""
    digest = hashlib.sha256()
    for item in _contents(steps):
        encoded = _encoded(item)
        digest.update(b"%d:%s" % (len(encoded), encoded))
    return digest.hexdigest()


def refuse_untrusted(steps: Any) -> None:
    classes = {type(item) for item in _contents(steps) if hasattr(type(item), "fit")}
    untrusted = sorted(cls.__name__ for cls in classes if not _HARMLESS.match(cls.__module__))
    if untrusted:
        raise ModelError(
            f"scoring it would run its {', '.join(untrusted)}; "
            "give --trust-model if you trust its author"
        )


def _contents(item: Any, holder_ids: tuple[int, ...] = ()) -> Iterator[Any]:
    """The item and then all that it holds. `holder_ids` stop the walk at a cycle."""
    yield item
    if id(item) not in holder_ids:
        for part in _parts(item):
            yield from _contents(part, (*holder_ids, id(item)))


def _parts(item: Any) -> list[Any]:
    if isinstance(item, np.ndarray):
        return item.ravel().tolist() if item.dtype == object else []
    if isinstance(item, list | tuple):
        return list(item)
    if isinstance(item, set | frozenset):
        return sorted(item, key=repr)
    if isinstance(item, dict):
        keys = sorted(item.keys() - {"_sklearn_version"}, key=str)
        return [part for key in keys for part in (key, item[key])]
    if isinstance(item, partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, CodeType):
        return [item.co_code, item.co_names, *item.co_consts]
    if isinstance(item, FunctionType):
        if _is_from_library(item):
            return []
        captured = [cell.cell_contents for cell in item.__closure__ or ()]
        return [item.__defaults__, item.__code__, *captured]
    if isinstance(item, str | bytes | int | float | np.generic | np.dtype | np.ufunc | type | None):
        return []
    if hasattr(item, "fit"):
        # Include the code of a user's own `transform`, so that editing it changes the digest.
        transform = None if _is_from_library(type(item)) else getattr(type(item), "transform", None)
        return [item.__getstate__(), getattr(transform, "__wrapped__", transform)]
    # Any other object holds what pickle would save: its constructor's arguments, and its state.
    reduced = item.__reduce_ex__(_PICKLE_PROTOCOL)
    return [] if isinstance(reduced, str) else list(reduced[1:3])


def _is_from_library(item: Any) -> bool:
    return str(item.__module__).partition(".")[0] in _LIBRARIES


def _encoded(item: Any) -> bytes:
    """The item as bytes, leaving out its `_parts`."""
    if isinstance(item, np.ndarray) and item.dtype != object:
        return repr((item.dtype.str, item.shape)).encode() + item.tobytes()
    if isinstance(item, np.generic):
        return repr(item.item()).encode()
    if isinstance(item, str | bytes | int | float | np.dtype | None):
        return repr(item).encode()
    if isinstance(item, dict):
        return b"{}"
    if isinstance(item, np.ndarray | list | tuple):
        return b"[%d]" % len(item)
    return str(getattr(item, "__name__", type(item).__name__)).encode()
