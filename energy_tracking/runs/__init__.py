"""Runs as labels on the recorders' charges: the session, the choice of run, sums by run, ranks, and the wait for idle."""
