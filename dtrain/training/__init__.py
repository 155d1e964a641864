"""The trainer. One step passes through loop.py, update.py and the estimator."""
