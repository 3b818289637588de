"""Choose the type that each kept column is written in.

It is the type that most readers support among those that hold the values exactly, and it is the
same in all files.
"""

from silvic_ray.columns.kept.one_type import KeptTypes, common_schema, conform
from silvic_ray.columns.kept.portability import portable, unportable

__all__ = ["KeptTypes", "common_schema", "conform", "portable", "unportable"]
