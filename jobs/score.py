#!/usr/bin/env python3
"""The entry point for `ray job submit`. It takes the flags of `silvic-ray score`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from silvic_ray.cli import main

    main(["score", *sys.argv[1:]])
