"""Operations on a model: loading and freezing weights, averaging, activation checkpointing, and the like."""
