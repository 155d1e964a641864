"""The trainer and its parts. One step passes through trainer.py, update.py and the estimator."""
