"""Choose the type that each kept column is written in.

Of the types that hold its values exactly, a column gets the one that most readers support. It has
that type in all files.
"""

from silvic_ray.columns.kept.one_type import KeptTypes, common_schema, conform
from silvic_ray.columns.kept.portability import portable, unportable

__all__ = ["KeptTypes", "common_schema", "conform", "portable", "unportable"]
