"""The boards that can be measured, and which of them a job means."""
