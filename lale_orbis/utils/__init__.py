"""Input validation, errors, parameter schemas and seeds, shared by all other packages."""
