"""Studies: many trials of one app, each an ordinary run folder.

The folders are the state. Every host reads from them what is left to do, and claims a task before it starts it.
"""
