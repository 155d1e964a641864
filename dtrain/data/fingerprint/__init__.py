"""Fingerprints, which tell whether a split has the data that the run began with."""
