"""llama.cpp: its source, our patches, and builds of them."""
