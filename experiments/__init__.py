"""Studies and benchmarks. Run them from the repository's root; they are not part of the installed package."""
