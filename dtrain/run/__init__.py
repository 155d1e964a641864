"""The run folder: its settings, checkpoints, journal and status. Only the chief touches it."""
