"""Blank secrets in text that is about to be shown or stored.

Never redact a path that will be opened.
"""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

_BLANK = "***"
_SHORTEST_SECRET = 4
_VARIABLE_PREFIXES = ("AWS_", "AZURE_", "FSSPEC_", "GCSFS_", "GOOGLE_", "RAY_AUTH_")
_SECRET_NAME = re.compile(
    r"secret|token|passw|passphrase|key|credential|connection_string|auth|cookie|sig(nature)?$",
    re.I,
)
# Names that look secret but hold a location or a method, such as AWS_WEB_IDENTITY_TOKEN_FILE and
# RAY_AUTH_MODE.
_HARMLESS_NAME = re.compile(r"_(credentials|file|filename|path|ur[il]|host|mode)$|^keyfile$", re.I)
# Values of the `token` option for GCS that only say how to log in.
_GCS_METHODS = {"anon", "browser", "cache", "cloud", "google_default"}
_SIGNATURE = re.compile(r"\bsig=([^&;]+)")
_KEY_ID_NAME = re.compile(r"^(fsspec_s3_)?key$|key_?id$", re.I)
_CONNECTION_SECRET = re.compile(r"(?:AccountKey|SharedAccessSignature)=([^;]+)", re.I)

_LOGIN = re.compile(
    # In an HTTP URI, `name@` with no password may be a token. In other URIs, such as Azure's, it
    # is not a secret.
    r"(?:(?<=http://)|(?<=https://))(?P<token>[^/\s@:]+)@"
    r"|(?<=://)[^/\s@:]*:(?P<password>[^/\s]*"
    # A password may hold a slash. But digits and a slash after the colon are a port and a path.
    r"|(?!\d*/)[^\s@]*)@"
)
# An HTTP URI up to its `?`, and then its query without the punctuation that may follow in a text.
_QUERY = re.compile(r"(https?://[^\s?]+\?)([^\s'\"]+?)(?=[:;,.]?(?:[\s'\"]|$))")
_URI = re.compile(r"(\w+://\S+)")

_secrets: set[str] = set()
_key_ids: set[str] = set()


def remember(uri: str = "", options: Mapping[str, Any] | None = None) -> None:
    """Learn the secrets in a URI and in storage options, so that `redact` blanks them anywhere."""
    for name, value in [*_in_uri(uri), *_in_options(options)]:
        if len(value) >= _SHORTEST_SECRET:
            known = _key_ids if _KEY_ID_NAME.search(name) else _secrets
            # A message may show the value as it is, or as a URI or a `repr` spells it.
            known.update({value, unquote(value), quote(value, safe=""), repr(value)[1:-1]})


def without_login(uri: str) -> str:
    """The URI with its login and any HTTP query blanked. Its path stays as it is."""
    return _QUERY.sub(rf"\1{_BLANK}", _LOGIN.sub(f"{_BLANK}@", uri))


def redact(text: str) -> str:
    """Blank every secret that this process has met in options, URIs or its environment."""
    remember(options={n: v for n, v in os.environ.items() if n.startswith(_VARIABLE_PREFIXES)})
    text = _blank(without_login(text), _secrets)
    # An access key's id is often a user name, and a bucket or a folder may have the same name. So
    # ids are blanked only outside URIs.
    parts = _URI.split(text)
    parts[::2] = [_blank(part, _key_ids) for part in parts[::2]]
    return "".join(parts)


def _blank(text: str, secrets: set[str]) -> str:
    # Blank the longest first, as one secret may contain another. Copy the set, as another thread
    # may be adding to it.
    for secret in sorted(secrets.copy(), key=len, reverse=True):
        text = text.replace(secret, _BLANK)
    return text


def _in_uri(uri: str) -> Iterator[tuple[str, str]]:
    for login in _LOGIN.finditer(uri):
        # A library may split the URI at a slash in the password, and show only one part in its
        # error. So each part is a secret too.
        secret = login["token"] or login["password"]
        yield from (("password", part) for part in (secret, *secret.split("/")))
    for query in _QUERY.finditer(uri):
        yield from _in_options(dict(parse_qsl(query[2])))


def _in_options(value: Any, name: str = "", is_secret: bool = False) -> Iterator[tuple[str, str]]:
    """Yield each secret with its name. `is_secret` says that `value` lies under a secret name."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            name = str(key)
            has_secret_name = bool(_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name)
            yield from _in_options(inner, name, is_secret or has_secret_name)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _in_options(inner, name, is_secret)
    elif isinstance(value, str):
        yield from _in_uri(value)
        if is_secret and value not in _GCS_METHODS:
            yield name, value
            yield from (("secret", part) for part in _CONNECTION_SECRET.findall(value))
            yield from (("secret", part) for part in _SIGNATURE.findall(value))
