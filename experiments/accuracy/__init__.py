"""Benchmark of the search's accuracy and time against release 0.2.0 and peers, at equal pass rates."""
