"""What the dashboard knows of each run, read from its journal or its datalink."""
