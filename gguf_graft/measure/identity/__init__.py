"""Whether drafting, a cached start or another client changes a token."""
