"""What a build computes on. Each back end is one module."""
