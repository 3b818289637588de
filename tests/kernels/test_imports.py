"""The import linter cannot see into `kernels/`, so its place at the bottom is checked here."""

import re

from silvic_ray.kernels import DIRECTORY


def test_kernels_import_nothing_of_ours_but_the_compiler():
    sources = list(DIRECTORY.rglob("*.py"))
    upward = r"^\s*(from|import) (silvic_ray(?!\.jit )|\.\.\.)"
    assert len(sources) > 5
    assert [path for path in sources if re.search(upward, path.read_text(), re.M)] == []
