"""Bytes in, bytes out: tensor types, metadata fields, the header codec and block codecs."""
