"""Benchmark of held-out fairness and accuracy, for the search and its peers."""
