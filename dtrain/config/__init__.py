"""From keyword arguments, flags, ini files and defaults to one frozen set of settings."""
