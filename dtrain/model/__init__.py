"""What dtrain does to a model: loading and freezing weights, averaging, compiling, and the like."""
