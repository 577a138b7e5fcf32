"""Contenders that can run in another Python environment. Nothing here imports the rest of `experiments`."""
