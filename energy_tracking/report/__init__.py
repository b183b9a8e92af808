"""Self-contained HTML pages: a run's report, and what a comparison's page shares with it."""
