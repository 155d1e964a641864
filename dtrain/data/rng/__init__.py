"""Random numbers that belong to each sample, whichever worker reads it."""
