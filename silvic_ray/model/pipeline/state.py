"""Walk the contents of fitted steps, to hash them and to decide whether they are safe to run."""

import hashlib
import re
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from silvic_ray.errors import ModelError

# These only compute on the numbers that they are given. Others may read files, as text
# vectorizers can, or hand unchecked arrays to compiled code.
_HARMLESS = re.compile(
    r"sklearn\.(preprocessing|impute\._base|compose|pipeline|feature_selection|decomposition"
    r"|calibration|isotonic|frozen)\b"
)
_LIBRARIES = ("sklearn", "numpy", "scipy", "pandas", "builtins", "silvic_ray")


def digest_of(steps: Any) -> str:
    """A digest of fitted steps. Saving them to a file and loading them again does not change it."""
    digest = hashlib.sha256()
    for item in _contents(steps, ()):
        digest.update(b"%d:%s" % (len(spelled := _spelled(item)), spelled))
    return digest.hexdigest()


def refuse_untrusted(steps: Any) -> None:
    kinds = {type(item) for item in _contents(steps, ()) if hasattr(type(item), "fit")}
    if others := sorted(kind.__name__ for kind in kinds if not _HARMLESS.match(kind.__module__)):
        raise ModelError(
            f"scoring it would run its {', '.join(others)}; "
            "give --trust-model if you trust its author"
        )


def _contents(item: Any, outer: tuple[int, ...]) -> Iterator[Any]:
    """The item and then all that it holds. `outer` are the ids of the items that hold it."""
    yield item
    if id(item) not in outer:
        for part in _parts(item):
            yield from _contents(part, (*outer, id(item)))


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
        return [] if _is_a_librarys(item) else [item.__defaults__, *_captured(item)]
    if isinstance(item, str | bytes | int | float | np.generic | np.dtype | np.ufunc | type | None):
        return []
    # Include the code of a user's own `transform`, so that editing it changes the digest.
    code = None if _is_a_librarys(type(item)) else getattr(type(item), "transform", None)
    if hasattr(item, "fit"):
        return [item.__getstate__(), getattr(code, "__wrapped__", code)]
    reduced = item.__reduce_ex__(4)
    return [] if isinstance(reduced, str) else list(reduced[1:3])


def _captured(function: FunctionType) -> list[Any]:
    return [function.__code__, *(cell.cell_contents for cell in function.__closure__ or ())]


def _is_a_librarys(item: Any) -> bool:
    return str(item.__module__).partition(".")[0] in _LIBRARIES


def _spelled(item: Any) -> bytes:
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
