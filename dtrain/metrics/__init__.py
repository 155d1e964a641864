"""Metrics that are exact over a whole set and all ranks.

named.py has the built-in metrics, and is where a new one goes. meter.py accumulates them over steps, and whole_set.py
computes users' metrics that are not sums. criteria.py prepares targets for torch's losses.
"""
