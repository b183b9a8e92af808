"""What it takes to repeat a run, and to show that two runs did the same work."""
