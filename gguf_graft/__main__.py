"""`python -m gguf_graft`, the same as `graft`."""

from gguf_graft.cli.main import main

main()
