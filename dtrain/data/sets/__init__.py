"""The built-in data sets, and the readers of their files."""
