"""The run folder: its settings, checkpoints and journal. Only the chief touches it."""
