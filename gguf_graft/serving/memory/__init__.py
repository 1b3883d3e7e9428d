"""Where llama-server puts its memory, worked out from headers."""
