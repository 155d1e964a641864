"""`python -m dtrain` is the `dtrain` program."""

import sys

from dtrain.cli.program import main

sys.exit(main())
