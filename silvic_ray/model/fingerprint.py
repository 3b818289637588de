"""A model's fingerprint: the SHA-256 of a fixed encoding of its fields.

Saved outputs record the fingerprint, and verifying, resuming and drift checks compare it. So the
bytes that a model encodes to must never change: never edit a `label` or an `original` table below.

A new field of `Forest`, `Feature`, `InputRules` or `Link` goes in one of two places:

- In `added`, if it changes float32 scores. It must be None for every model that loaded before
  the field existed. None is not encoded, so those models keep their fingerprints.
- In `left_out`, if it does not change them. Models that differ only in such a field have the same
  fingerprint, so an output that depends on the field needs a separate digest of the field.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Encoder = Callable[[Any], bytes]


@dataclass(frozen=True)
class Encoding:
    """Which fields of one dataclass are encoded, in what order, and how."""

    label: str
    original: Mapping[str, Encoder]
    added: Mapping[str, Encoder] = field(default_factory=dict)
    left_out: tuple[str, ...] = ()

    def encode(self, item: object) -> bytes:
        """`label(name=value, ...)`, followed by the added fields."""
        pairs = (
            name.encode() + b"=" + encode(getattr(item, name))
            for name, encode in self.original.items()
        )
        return b"%s(%s)%s" % (self.label.encode(), b", ".join(pairs), b"".join(self._added(item)))

    def digest(self, item: object) -> str:
        """One SHA-256 over the values of the `original` fields and then the `added` fields."""
        digest = hashlib.sha256()
        for name, encode in self.original.items():
            digest.update(encode(getattr(item, name)))
        for part in self._added(item):
            digest.update(part)
        return digest.hexdigest()

    def _added(self, item: object) -> Iterator[bytes]:
        for name, encode in sorted(self.added.items()):
            if (value := getattr(item, name)) is not None:
                data = encode(value)
                # The name and length keep one field's bytes from being read as another's.
                yield b"+%s:%d:%s" % (name.encode(), len(data), data)


def _literal(value: object) -> bytes:
    """None, a string, a number, a boolean or a tuple of those, as Python writes it.

    The type counts: `1`, `1.0`, `True` and `np.int64(1)` are four different encodings.
    """
    return repr(value).encode()


def _array(dtype: str) -> Encoder:
    """An encoder that converts an array to `dtype`, and gives its bytes in row order."""
    return lambda array: np.asarray(array, dtype).tobytes()


def _its_digest(item: Any) -> bytes:
    return str(item.digest).encode()


def _tuple_of(encode: Encoder) -> Encoder:
    def encode_all(items: tuple[Any, ...]) -> bytes:
        form = b"(%s,)" if len(items) == 1 else b"(%s)"
        return form % b", ".join(map(encode, items))

    return encode_all


FEATURE = Encoding(
    label="Feature",
    original={
        "name": _literal,
        "categorical": _literal,
        "levels": _literal,
        "known_codes": _literal,
        "trained_range": _literal,
    },
    added={
        "null_is_level": _literal,
        "takes": _literal,
        "time_unit": _literal,
        "reaches_code": _literal,
        "hashes_booleans": _literal,
    },
)
INPUT_RULES = Encoding(
    label="InputRules",
    original={
        "precision": _literal,
        "missing_value": _literal,
        "lowest_category": _literal,
        "refuses_unseen": _literal,
        "names_lose_spaces": _literal,
        "refuses_missing": _literal,
        "refuses_infinite": _literal,
        "arrays_hold_codes": _literal,
    },
    added={"refuses_missing_category": _literal},
)
LINK = Encoding(
    label="Link",
    original={"function": _literal, "scale": _literal, "divisor": _literal},
    added={"calibration": _its_digest},
)
INPUTS = Encoding(
    label="Inputs",
    original={
        "features": _tuple_of(FEATURE.encode),
        "rules": INPUT_RULES.encode,
        "named": _literal,
        "unpaired_levels": _literal,
    },
    added={"derivation": _its_digest},
    left_out=("used",),
)
LINEAR_LEAVES = Encoding(
    label="LinearLeaves",
    original={
        "constants": _array("<f8"),
        "term_starts": _array("<i8"),
        "features": _array("<i4"),
        "coefficients": _array("<f8"),
    },
)
FOREST = Encoding(
    label="Forest",
    original={
        "format": _literal,
        "objective": _literal,
        "features": _tuple_of(FEATURE.encode),
        "base": _array("<f4"),
        "split_starts": _array("<i8"),
        "tree_output": _array("<i4"),
        "round_starts": _array("<i8"),
        "feature": _array("<i4"),
        "threshold": _array("<f8"),
        "left": _array("<i4"),
        "right": _array("<i4"),
        "missing_left": _array("?"),
        "zero_is_missing": _array("?"),
        "category_set": _array("<i4"),
        "leaf_values": _array("<f4"),
        "set_starts": _array("<i8"),
        "set_words": _array("<u4"),
        "link": LINK.encode,
        "averaged": _literal,
        "rules": INPUT_RULES.encode,
        "classes": _literal,
        "named": _literal,
        "unpaired_levels": _literal,
        "best_rounds": _literal,
    },
    added={
        "derived_from": INPUTS.encode,
        "linear": LINEAR_LEAVES.encode,
        "class_threshold": lambda threshold: _literal(tuple(threshold)),
        "offset_column": _literal,
    },
    left_out=(
        "float64_base",
        "float64_leaf_values",
        "float64_scale",
        "split_covers",
        "leaf_covers",
        "leaf_numbers",
        "_arrays",
    ),
)
EXTRAS = Encoding(
    label="Extras",
    original={},
    added={
        "float64_base": _array("<f8"),
        "float64_leaf_values": _array("<f8"),
        "float64_scale": _array("<f8"),
        "split_covers": _array("<f8"),
        "leaf_covers": _array("<f8"),
        "leaf_numbers": _array("<i8"),
    },
)
