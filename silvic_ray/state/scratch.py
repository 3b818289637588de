"""The files that only an unfinished run needs. Each has its run's id in its name."""

import re
import secrets
from dataclasses import dataclass, field

from silvic_ray.storage import Location

# In release 0.1.0, run ids had 32 digits, and a staged part's name had a digest but no run id.
RUN_FILE = re.compile(r"[a-z]+(-\d+)*-[0-9a-f]{16,32}(-[0-9a-f]+)?(\.json|\.staged)?")


@dataclass(frozen=True)
class Scratch:
    folder: Location
    run_id: str = field(default_factory=lambda: secrets.token_hex(8))

    def file(self, stem: str, suffix: str = "") -> Location:
        return self.folder / f"{stem}-{self.run_id}{suffix}"

    @property
    def marker(self) -> Location:
        """A file that the driver writes before scoring. A node that sees it shares the folder."""
        return self.file("run")
