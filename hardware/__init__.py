"""Checks of the package on a real GPU, which take under eight minutes. docs/hardware.md describes them."""
