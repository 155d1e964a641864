"""Operations on a model: loading and freezing weights, averaging, compiling, and the like."""
