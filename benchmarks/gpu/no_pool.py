"""A pytest plugin for the sanitizers. CuPy's memory pool would hide overruns from them."""


def pytest_configure() -> None:
    import cupy

    cupy.cuda.set_allocator(None)
