"""Each kind of store, and the choice of one for a URI."""

import inspect
from collections.abc import Mapping
from difflib import get_close_matches
from importlib import import_module
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from silvic_ray.errors import InputError
from silvic_ray.storage.stores.base import Store
from silvic_ray.storage.stores.disk import Disk

_AZURE = ("abfs", "abfss", "az")
_MODULES = {
    **dict.fromkeys(["s3", "s3a"], "s3"),
    **dict.fromkeys(["gs", "gcs"], "gcs"),
    **dict.fromkeys(_AZURE, "azure"),
    **dict.fromkeys(["http", "https"], "http"),
}
"""The module for each protocol. The store's class and the pip extra are named after the module."""


def options_for(uri: str, storage: Mapping[str, Any]) -> dict[str, Any]:
    """The options in `storage` for the URI's protocol, or else for an alias of that protocol.

    Aliases share options because `az://box/a` is recorded as `abfs://box/a`.
    """
    known = {*fsspec.available_protocols(), *fsspec.registry, "delta", "iceberg"}
    if unknown := storage.keys() - known:
        name = unknown.pop()
        raise InputError(f"[storage.{name}] names no protocol; use one such as s3, gs or abfs")
    protocol = _protocol_of(uri)
    aliases = [name for name, module in _MODULES.items() if module == _MODULES.get(protocol)]
    return next((dict(storage[name]) for name in [protocol, *aliases] if name in storage), {})


def open_store(uri: str, options: Mapping[str, Any]) -> tuple[Store, str]:
    """The store, and the URI's path in it."""
    try:
        if options:
            _refuse_misspelt(fsspec.get_filesystem_class(_protocol_of(uri)), options)
        # Other processes write here too, so a remembered listing would mislead.
        fs, path = fsspec.url_to_fs(uri, **{"use_listings_cache": False, **options})
        store = _store_of(fs)
        if _protocol_of(uri) in _AZURE:
            path = store.path_of(uri)  # See `Azure.path_of`.
        return store, path
    except Exception as error:  # Each client has its own exception types.
        extra = _MODULES.get(_protocol_of(uri)) if isinstance(error, ImportError) else None
        remedy = f"install silvic-ray's `{extra}` extra" if extra else "check the URI and options"
        raise InputError(f"{uri}: {error}; {remedy}") from None


def _protocol_of(uri: str) -> str:
    return fsspec.core.split_protocol(uri)[0] or "file"


def _store_of(fs: Any) -> Store:
    if isinstance(fs, LocalFileSystem):
        return Disk(fs)
    module = _MODULES.get(fs.protocol if isinstance(fs.protocol, str) else fs.protocol[0])
    if module is None or not fs.async_impl:
        return Store(fs)
    store_class: type[Store] = getattr(import_module(f"{__name__}.{module}"), module.capitalize())
    return store_class(fs)


def _refuse_misspelt(client: type, options: Mapping[str, Any]) -> None:
    """Refuse an unknown option whose name is close to a known one.

    Any other unknown option is allowed, because a client may pass it on to its own library.
    """
    known = {name for base in client.__mro__ for name in _parameters(base)}
    for name in options.keys() - known:
        if close := get_close_matches(name, known, n=1, cutoff=0.8):
            raise ValueError(f"there is no storage option `{name}`, but there is `{close[0]}`")


def _parameters(base: Any) -> list[str]:
    return list(inspect.signature(base.__init__).parameters)
