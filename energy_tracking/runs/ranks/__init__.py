"""The job's other ranks: they idle together, and rank 0 gathers their figures."""
