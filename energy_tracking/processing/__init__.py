"""Drives the engine's measurements, and passes what they give through the coordinator to their runs."""
