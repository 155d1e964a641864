"""Python runs this as each of the tests' many programs starts, since conftest.py puts this folder on their path."""

import gc

# By default a seventh of a short program's time goes into searching torch's modules for garbage as they load.
gc.set_threshold(50_000)
