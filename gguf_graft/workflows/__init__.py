"""Several operations in a row."""
