"""Speed and acceptance, plain beside drafted."""
