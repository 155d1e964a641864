"""What a checkpoint holds: capturing it from the live objects, and restoring it into them."""
