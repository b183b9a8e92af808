"""The first hour on a real GPU, in under eight minutes. docs/hardware.md describes it."""
