"""A server or a built library in, a typed report out."""
