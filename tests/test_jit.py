"""The cache follows the source's content. Damage to it only costs a compilation."""

import importlib
import re
import shutil
import sys

import numba
import pytest

from silvic_ray import jit
from tests.nights import ROOT

SOURCES = {
    "__init__.py": "",
    "digits.py": "TWO = 2",
    "factors.py": "from . import digits\nFACTOR = digits.TWO",
    "multiply.py": "from silvic_ray.jit import cached_njit\nfrom .factors import FACTOR\n"
    "@cached_njit()\ndef multiply(x):\n    return FACTOR * x",
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports the function afresh, as a new process would, and counts its hits in the cache."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "first/sample").mkdir(parents=True)
    for name, source in SOURCES.items():
        (tmp_path / "first/sample" / name).write_text(source)

    def load(folder="first", factor=2):
        monkeypatch.syspath_prepend(tmp_path / folder)
        jit._digest_and_imports.cache_clear()
        try:
            multiply = importlib.import_module("sample.multiply").multiply
            assert (multiply(2), multiply(0.25)) == (2 * factor, 0.25 * factor)
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] == "sample"]:
                del sys.modules[name]
        return sum(multiply.stats.cache_hits.values())

    return load


@pytest.mark.parametrize("is_in_home", [False, True])
def test_a_copy_of_the_source_elsewhere_compiles_nothing(load, tmp_path, monkeypatch, is_in_home):
    if is_in_home:
        monkeypatch.setattr(numba.config, "CACHE_DIR", "")
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    assert (load(), load("second")) == (0, 2)


def test_versions_that_differ_in_an_imported_file_are_kept_apart(load, tmp_path):
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    (tmp_path / "second/sample/digits.py").write_text("TWO = 3")
    assert [load(), load("second", 3), load(), load("second", 3)] == [0, 0, 2, 2]


def test_the_source_imports_its_own_modules_only_in_the_form_that_the_digest_follows():
    paths = [*ROOT.glob("silvic_ray/**/*.py"), *ROOT.glob("kernels/**/*.py")]
    unfollowed = re.compile(r"^import silvic_ray", re.MULTILINE)
    assert [path for path in paths if unfollowed.search(path.read_text())] == []


@pytest.mark.parametrize("damage", ["empty", "cut", "one bit", "swapped"])
def test_a_damaged_file_is_compiled_again_and_replaced(load, tmp_path, damage):
    assert (load(), load()) == (0, 2)
    files = list((tmp_path / "cache").rglob("*.nbc"))
    contents = [file.read_bytes() for file in files]
    for file, data, other in zip(files, contents, contents[::-1]):
        flipped = data[:900] + bytes([data[900] ^ 1]) + data[901:]
        damaged = {"empty": b"", "cut": data[:900], "one bit": flipped, "swapped": other}
        file.write_bytes(damaged[damage])
    assert (load(), load()) == (0, 2)


@pytest.mark.parametrize("denied", ["tempfile.TemporaryFile", "pathlib.Path.write_bytes"])
def test_no_folder_needs_to_be_writable(load, monkeypatch, denied):
    def deny(*_, **__):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(denied, deny)
    assert (load(), load()) == (0, 0)
