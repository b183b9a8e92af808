"""Which run a task's figures go to."""
