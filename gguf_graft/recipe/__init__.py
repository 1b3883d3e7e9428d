"""The recipe's format, and finding one."""
