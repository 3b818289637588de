"""A cache of compiled code that is damaged or cannot be written only costs a compilation."""

import importlib.util

import numba
import pytest

SOURCE = "from silvic_ray.jit import cached_njit\n@cached_njit()\ndef double(x):\n    return 2 * x"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports the function afresh, as a new process would."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "doubling.py").write_text(SOURCE)

    def load():
        spec = importlib.util.spec_from_file_location("doubling", tmp_path / "doubling.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(importlib.sys.modules, "doubling", module)
        spec.loader.exec_module(module)
        assert (module.double(2), module.double(0.25)) == (4, 0.5)
        return sum(module.double.stats.cache_hits.values())

    return load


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
