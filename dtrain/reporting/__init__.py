"""Reporting on a run: messages, status, the terminal and loggers."""
