"""From readings and spans to joules per task. Pure NumPy: no clock, no threads, no I/O."""
