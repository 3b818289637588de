"""Decode a model's JSON."""

import json
from typing import Any

import msgspec


def decode_json(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        # Three times slower, but it accepts the NaN and Infinity that XGBoost sometimes writes.
        return json.loads(data)
