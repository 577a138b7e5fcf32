"""Read tables from files, and write them."""
