"""What the outside sees of a run: messages, status, the terminal and loggers."""
