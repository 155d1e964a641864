"""The setting `nproc`: the calling process becomes the chief, and torch's launcher starts its followers.

So the program itself runs once, and its model, its hooks, its terminal and its signals are those of rank 0.
"""
