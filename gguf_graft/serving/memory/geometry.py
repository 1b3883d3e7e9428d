"""The dimensions that decide a model's memory, block by block."""

from dataclasses import dataclass

from gguf_graft.errors import InputError
from gguf_graft.format.architectures import known_of
from gguf_graft.format.heads import split_name
from gguf_graft.serving.drafters import TOKENS_KEY
from gguf_graft.storage import Model, Tensor

TABLE, OUTPUT = "token_embd.weight", "output.weight"


@dataclass(frozen=True, eq=False)
class Block:
    """A decoder block. `kv_heads` is 0 where it has no attention."""

    tensors: dict[str, Tensor]
    rotated: frozenset[str]
    """The matrices that are stored in a Hadamard basis, so that their input is turned first."""
    heads: int
    kv_heads: int
    is_recurrent: bool

    def rows(self, name: str) -> int:
        """The width of what a matrix gives, or 0 if the block has no such matrix."""
        tensor = self.tensors.get(f"{name}.weight")
        return tensor.shape[1] if tensor and len(tensor.shape) > 1 else 0


class Geometry:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.width = self.number("embedding_length")
        count = self.number("block_count")
        if not (0 < count <= len(model.tensors) or model.head.blocks) or self.width < 1:
            raise InputError(
                f"{model.label} does not give its width and its number of blocks",
                "`graft inspect` shows what the file holds.",
            )
        tokens = model.metadata.get(TOKENS_KEY)
        self.vocabulary = (tokens and tokens.count) or self.number("vocab_size")
        self.trained_ctx = self.number("context_length")
        self.rotated = frozenset(
            model.metadata.strings("prism.hadamard.weight_names")
            + model.metadata.strings("prism.hadamard.inverse_weight_names")
        )
        by_block: dict[int, dict[str, Tensor]] = {}
        for name, tensor in model.tensors.items():
            index, rest = split_name(name)
            if index is not None:
                by_block.setdefault(index, {})[rest] = tensor
        blocks = {index: self._block(index, by_block[index]) for index in sorted(by_block)}
        self.trunk = [block for index, block in blocks.items() if index not in model.head.blocks]
        self.head = [blocks[index] for index in model.head.blocks]

        heads = max((block.heads for block in blocks.values()), default=0)
        self.key_size = self.number("attention.key_length") or self.width // max(heads, 1)
        self.value_size = self.number("attention.value_length") or self.width // max(heads, 1)
        # Latent attention keeps one vector a token, which serves as both key and value.
        self.caches_values = not self.number("attention.key_length_mla")

        state, inner = self.number("ssm.state_size"), self.number("ssm.inner_size")
        self.inner, self.inner_keys = inner, self.number("ssm.group_count") * state
        history = max(self.number("ssm.conv_kernel") - 1, 0)
        self.conv_state = history * (inner + 2 * self.inner_keys)
        self.state = state * inner
        """With `conv_state`, the floats that one recurrent block remembers."""

    @property
    def can_replay(self) -> bool:
        is_usual = (self.number("ssm.state_size"), self.number("ssm.conv_kernel")) == (128, 4)
        return is_usual and known_of(self.model.architecture).long_drafts

    def number(self, suffix: str, block: int = 0) -> int:
        """One of the architecture's counts, which may be given block by block."""
        values = self.model.metadata.integers(self.model.key(suffix))
        return max(0, values[min(block, len(values) - 1)]) if values else 0

    def _block(self, index: int, tensors: dict[str, Tensor]) -> Block:
        heads = self.number("attention.head_count", index)
        has_own_count = self.model.key("attention.head_count_kv") in self.model.metadata
        kv_heads = self.number("attention.head_count_kv", index) if has_own_count else heads
        is_recurrent = any(name.startswith(("ssm_", "shortconv", "time_mix")) for name in tensors)
        attends = any(name.startswith(("attn_output", "attn_out.")) for name in tensors)
        rotated = frozenset(
            name.removesuffix(".weight")
            for name in tensors
            if f"blk.{index}.{name}" in self.rotated
        )
        return Block(tensors, rotated, heads, kv_heads if attends else 0, is_recurrent)
