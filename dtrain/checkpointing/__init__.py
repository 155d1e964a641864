"""Capturing a checkpoint from the live objects, and restoring it into them. storage/ has the files.

To save another part of dtrain, give it `state_dict` and `load_state_dict`, and add it to `checkpoint_entries` in
engine/build.py. Give older checkpoints a value for it in storage/upgrade.py. If scoring needs it, name it in
restore.py.
"""
