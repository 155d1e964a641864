"""The rehearsal, which runs the user's step and undoes it, and what is learnt from it."""
