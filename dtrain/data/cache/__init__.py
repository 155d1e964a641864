"""The `cache` setting: the deterministic part of each sample is computed once."""
