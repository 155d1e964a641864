"""A run's life: its start, resume or fork, the commands and signals that it obeys, and its recovery."""
