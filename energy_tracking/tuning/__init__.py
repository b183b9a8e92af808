"""`tune`, and its result."""
