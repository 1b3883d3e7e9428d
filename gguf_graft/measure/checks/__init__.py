"""Checks of any OpenAI-compatible server, as its clients would use it."""
