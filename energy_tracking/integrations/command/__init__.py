"""Measures a program that cannot be edited, for `energy-tracking run`."""
