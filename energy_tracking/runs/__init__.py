"""Runs as labels on the recorders' charges: the session, the choice of run, its sums, ranks, and waits for idle."""
