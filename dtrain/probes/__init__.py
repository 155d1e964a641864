"""Rehearsals, which run the user's step and undo it, and the tests that are built on them."""
