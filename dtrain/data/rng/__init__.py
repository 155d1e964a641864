"""Random numbers that belong to each sample, whichever worker reads it.

Reading and transforms are seeded by the sample's position in the epoch (seeds.py, seeder.py). Augmentations of whole
batches draw by its index in the data set (draws.py).
"""
