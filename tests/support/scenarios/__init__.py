"""Runs for the tests to make under real launchers. A job is costly to start, so one job makes many of them.

A scenario is a function that every rank calls. `run.py` and `sharded.py` are the programs that a launcher starts.
"""
