"""Write tiny random models that carry their own MTP head, for tests on the real server.

    python -m tools.tiny_models FAMILY OUT.gguf

Their text means nothing, but every draft depends on every tensor of the head.
"""

from tools.tiny_models.families import FAMILIES
from tools.tiny_models.spec import (
    EMBD,
    EXPERTS,
    FFN,
    VOCAB,
    Spec,
    expert_tensors,
    own_keys,
    rotated,
)

__all__ = [
    "EMBD",
    "EXPERTS",
    "FAMILIES",
    "FFN",
    "VOCAB",
    "Spec",
    "expert_tensors",
    "own_keys",
    "rotated",
]
