"""`python -m silvic_ray` is `silvic-ray`."""

from silvic_ray.cli import main

main()
