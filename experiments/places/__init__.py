"""Benchmark of the realized rate and the precision under a fixed selection rate."""
