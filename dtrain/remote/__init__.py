"""Folders in object storage. The rest of dtrain works on a local copy, which this package fills and sends back.

Nothing in the store is ever overwritten. A file's content is a list of objects, and a manifest names them all.
"""
