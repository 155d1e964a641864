"""Training on several sources at once: `Zip` and `Mix`."""
