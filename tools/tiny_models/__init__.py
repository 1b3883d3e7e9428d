"""Write tiny random models that carry their own MTP head, for tests on the real server.

    python -m tools.tiny_models FAMILY OUT.gguf [--headless]

Their text means nothing, but every draft depends on every tensor of the head.
"""

from tools.tiny_models.families import FAMILIES, SHARED, shared
from tools.tiny_models.spec import (
    EMBD,
    EXPERTS,
    FFN,
    VOCAB,
    Spec,
    expert_tensors,
    headless,
    own_keys,
    rotated,
    with_draft_vocabulary,
)

__all__ = [
    "EMBD",
    "EXPERTS",
    "FAMILIES",
    "FFN",
    "SHARED",
    "VOCAB",
    "Spec",
    "expert_tensors",
    "headless",
    "own_keys",
    "rotated",
    "shared",
    "with_draft_vocabulary",
]
