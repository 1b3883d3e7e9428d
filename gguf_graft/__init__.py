"""GGUF surgery and model packaging."""
