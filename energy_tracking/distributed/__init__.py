"""How the ranks of one job idle together, and how their figures reach rank 0. None of it is a collective."""
