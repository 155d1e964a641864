"""The two command lines, and where a new subcommand goes.

`dt.main` (app.py) runs an app's estimator. Its subcommands are Trainer methods, listed in `app.COMMANDS`.
The `dtrain` program (program.py) needs no model. Its subcommands are modules here, listed in `program.COMMANDS`.
"""
