"""The changes made to a run while it goes on, and their effect on the optimizers."""
