"""A model packed with its server, its evidence and its card, and the checks of one."""
