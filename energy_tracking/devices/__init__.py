"""The GPUs that can be measured, and which of them a job means."""
