"""Training itself: the state, the step, validation and the loop."""
