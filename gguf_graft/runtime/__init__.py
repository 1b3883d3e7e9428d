"""Fetch, patch and build llama.cpp, and run its server."""
