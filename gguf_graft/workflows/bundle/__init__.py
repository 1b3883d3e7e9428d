"""A release as one folder: the model, a server for it, and the evidence."""
