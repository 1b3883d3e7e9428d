"""This machine: processor, memory, cards, programs, child processes and the cache folder."""
