"""The kinds of split: tensors in memory, a map-style Dataset, and a stream."""
