"""Resolves keyword arguments, flags, config files and defaults into one frozen set of settings.

settings.py declares every setting, and is where a new one goes. schema.py turns the declarations into a flat table,
sources.py collects the values given for each setting, and config.py resolves them into the context that the run reads.
files.py reads the config files. spec.py pairs that with the run's folder and the settings stored there.
"""
