"""The parts of the engine benchmark, one section each."""
