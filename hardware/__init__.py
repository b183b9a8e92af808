"""Checks of the package on a real GPU, which take under eight minutes. README.md here describes them."""
