"""Users' state as bytes that hold no code, and back."""
