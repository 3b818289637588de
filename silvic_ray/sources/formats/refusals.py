"""Tell a damaged file from a sound one that holds something we cannot read or keep."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import pyarrow as pa

from silvic_ray.errors import InputError
from silvic_ray.storage import is_storage_fault

UNKEEPABLE = b"silvic-ray:unkeepable"
"""The key, in a field's metadata, that marks a column which `--keep` must refuse.

The value under this key says what the column holds.
"""

# pyarrow raises the same types for unsupported features as for damage, so the message is matched.
_UNSUPPORTED = re.compile(r"(en|de)crypt|(codec|compression).* not (built|supported)|Old metadata")


def is_about_content(error: Exception) -> bool:
    """Whether the file's bytes caused the error, and not the store or this machine."""
    return not is_storage_fault(error) and not isinstance(error, MemoryError)


def is_unsupported(error: Exception) -> bool:
    return isinstance(error, NotImplementedError) or bool(_UNSUPPORTED.search(str(error)))


def unsupported(subject: str, error: Exception) -> InputError:
    if "crypt" in str(error):
        return InputError(f"{subject} is encrypted; score a decrypted copy")
    return InputError(
        f"{subject} uses something that pyarrow cannot read ({str(error).strip()}); "
        "write the file again without it"
    )


@contextmanager
def classifying_errors(
    refusal: Callable[[Exception], InputError] = lambda error: unsupported("the file", error),
) -> Iterator[None]:
    """Raise ArrowInvalid for a damaged file, and `refusal(error)` for an unsupported one."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if not is_about_content(error):
            raise
        if is_unsupported(error):
            raise refusal(error) from None
        raise pa.ArrowInvalid(str(error)) from None


def with_unkeepable(schema: pa.Schema, contents: Mapping[str, str]) -> pa.Schema:
    """Mark the columns that `--keep` must refuse. `contents` maps each to what it holds."""
    if not contents:
        return schema
    for index, name in enumerate(schema.names):
        if name in contents:
            field = schema.field(index).with_metadata({UNKEEPABLE: contents[name]})
            schema = schema.set(index, field)
    return schema


def with_unreadable(schema: pa.Schema, contents: Mapping[str, str]) -> pa.Schema:
    """Give these columns an opaque type that fits no feature, named after what they hold."""
    if not contents:
        return schema
    for index, name in enumerate(schema.names):
        if name in contents:
            opaque = pa.opaque(pa.null(), contents[name], "unreadable")
            schema = schema.set(index, pa.field(name, opaque))
    return with_unkeepable(schema, contents)


def refuse_unreadable(contents: Mapping[str, str], names: Sequence[str]) -> None:
    for name, content in contents.items():
        if name in names:
            raise InputError(
                f"column {name!r} holds {content}, which pyarrow cannot read as such; "
                "give it another type, or leave it out of the job"
            )
