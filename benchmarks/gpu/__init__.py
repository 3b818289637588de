"""Checks and timings that need an NVIDIA GPU. docs/cuda.md says how to run them."""
