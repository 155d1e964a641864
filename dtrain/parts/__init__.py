"""What an estimator builds: placed on its device, prepared, captured and restored."""
