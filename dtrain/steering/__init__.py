"""The changes made to a run while it goes on, and their effect on the optimizers.

The other commands, such as pause, save and rollback, are obeyed in run/commands.py.
"""
