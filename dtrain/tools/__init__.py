"""Looking inside a run, and taking its model out."""
