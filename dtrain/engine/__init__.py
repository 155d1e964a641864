"""Training itself: building its parts, the step, validation and the loop."""
