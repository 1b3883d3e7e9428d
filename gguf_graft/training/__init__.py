"""Training a head on a model's own replies. Only this folder imports PyTorch, in a child."""
