"""A build's library, driven from Python in a child process."""
