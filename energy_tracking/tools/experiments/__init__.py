"""Whole experiments: their runs as a table, and their total."""
