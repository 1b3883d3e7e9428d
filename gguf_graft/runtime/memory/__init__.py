"""What llama-server will allocate for a model, worked out from the model's header."""
