"""Capturing a checkpoint from the live objects, and restoring it into them. storage/ has the files."""
