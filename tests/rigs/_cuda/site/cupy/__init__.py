"""With `site` on PYTHONPATH, this module becomes the real CuPy, on the pretended GPUs."""


def _become_cupy():
    import sys
    from importlib.machinery import PathFinder
    from pathlib import Path

    site, module = Path(__file__).resolve().parents[1], sys.modules[__name__]
    real = PathFinder.find_spec("cupy", [p for p in sys.path if Path(p).resolve() != site])
    if real is None:
        raise ModuleNotFoundError("No module named 'cupy'", name="cupy")
    # The module is filled rather than replaced, as another thread may already hold it.
    module.__file__, module.__path__ = real.origin, real.submodule_search_locations
    real.loader.exec_module(module)

    sys.path.append(str(site.parents[3]))
    from tests.rigs._cuda.plug import plug_in

    plug_in()


_become_cupy()
