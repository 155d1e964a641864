"""The charts and panels that a page is made of."""
