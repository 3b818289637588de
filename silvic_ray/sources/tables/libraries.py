"""Give the table libraries our storage options, and turn their failures into messages."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from silvic_ray.errors import InputError, RunError, SilvicError

# For each of fsspec's options: its name in deltalake, and in pyiceberg.
_OPTIONS = {
    "s3": {
        "key": ("aws_access_key_id", "s3.access-key-id"),
        "secret": ("aws_secret_access_key", "s3.secret-access-key"),
        "token": ("aws_session_token", "s3.session-token"),
        "endpoint_url": ("aws_endpoint_url", "s3.endpoint"),
        "region_name": ("aws_region", "s3.region"),
        "anon": ("aws_skip_signature", "s3.anonymous"),
    },
    "abfs": {
        "account_name": ("azure_storage_account_name", "adls.account-name"),
        "account_key": ("azure_storage_account_key", "adls.account-key"),
        "sas_token": ("azure_storage_sas_token", "adls.sas-token"),
    },
}
_TERMINAL_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PASSING_FAULT = re.compile(
    r"timed? ?out|error sending request|connection|NETWORK|\b50[0234]\b|database is locked", re.I
)


def options_for(library: str, storage: Mapping[str, Any]) -> dict[str, str]:
    """`library` is "delta" or "iceberg". `storage[library]` overrides the translated options."""
    options = {}
    for protocol, names in _OPTIONS.items():
        given = storage.get(protocol, {})
        for name, value in (given.get("client_kwargs", {}) | given).items():
            if name in names and value is not None:
                in_delta, in_iceberg = names[name]
                options[in_iceberg if library == "iceberg" else in_delta] = value
    options |= storage.get(library, {})
    return {name: str(v).lower() if isinstance(v, bool) else str(v) for name, v in options.items()}


@contextmanager
def library_errors(library: str, uri: str) -> Iterator[None]:
    try:
        yield
    except (SilvicError, MemoryError):
        raise
    except ImportError as error:
        raise InputError(f"{uri}: {error}; install silvic-ray's `{library}` extra") from None
    except Exception as error:  # Each store and catalog has its own exception types.
        words = " ".join(_TERMINAL_COLOUR.sub("", str(error)).split())
        if _PASSING_FAULT.search(words):
            raise RunError(f"{uri}: {words:.400}; run the same command again") from None
        raise InputError(
            f"{uri}: {type(error).__name__}: {words:.400}; check the table and [storage.{library}]"
        ) from None
