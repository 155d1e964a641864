"""Encodes the user's state as bytes that hold no code, and decodes it."""
