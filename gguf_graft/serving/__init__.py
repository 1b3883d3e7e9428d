"""A model as a running server: its settings, its memory, its process and its client."""
