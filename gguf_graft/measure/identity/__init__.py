"""Whether drafting changes a token."""
