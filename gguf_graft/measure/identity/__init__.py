"""Whether drafting, or a cached start, changes a token."""
