"""All model I/O: local and HTTP sources, shards, plans, and the one writer."""

from gguf_graft.storage.model import Model, Shard, Tensor, open_model
from gguf_graft.storage.source import Location

__all__ = ["Location", "Model", "Shard", "Tensor", "open_model"]
