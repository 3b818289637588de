"""Files behind any fsspec URI."""

from silvic_ray.storage.faults import is_storage_fault
from silvic_ray.storage.location import Location
from silvic_ray.storage.stores.base import Listing, version_of

__all__ = ["Listing", "Location", "is_storage_fault", "version_of"]
