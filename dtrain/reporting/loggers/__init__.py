"""Loggers: each follows the run's journal from a process of its own, which needs no torch.

So a logger's library cannot slow the trainer, fail it, or draw from its random streams.
"""
