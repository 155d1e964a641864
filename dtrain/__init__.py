"""Exact, steerable and fast training for PyTorch."""
