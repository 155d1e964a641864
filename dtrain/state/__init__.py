"""The user's objects: walking them, detecting changes, and saving and restoring them without code."""
