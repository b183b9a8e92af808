"""The clock, threads, and the life of the process."""
