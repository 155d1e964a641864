"""The tools beside training: check, summary, profile, find_lr, tune, predict and export."""
