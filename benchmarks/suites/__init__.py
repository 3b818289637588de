"""Each module has `run(only, seed)`, which yields results."""
