"""Users' objects: walking them, telling whether they have changed, and saving and restoring them without code."""
