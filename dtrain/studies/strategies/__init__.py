"""The ways in which a study decides what to train next: a grid or a search with halving, and evolution."""
