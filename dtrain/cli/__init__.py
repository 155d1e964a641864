"""The command lines: `dt.main` for an app, and the `dtrain` program."""
