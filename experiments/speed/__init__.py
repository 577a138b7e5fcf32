"""Time and peak memory of every interface, beside its peer in the same run."""
