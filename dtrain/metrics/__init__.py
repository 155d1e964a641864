"""Metrics that are exact over a whole set and all ranks."""
