"""The graphs that llama.cpp reserves memory for, sketched as the sizes of their tensors.

They follow its llama, qwen2, qwen3 and qwen35 graphs and their heads step by step, and stand in
for other architectures.
Steps that take no memory and shorten no tensor's life are left out.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from gguf_graft.serving.memory.allocator import Graph, Node
from gguf_graft.serving.memory.geometry import OUTPUT, TABLE, Block, Geometry

_FLOAT = 4
_HALF = 2
_UNQUANTIZED = ("f16", "bf16", "f32")
# The caches that Vulkan copies, and from which batch on. Those of halves, only on AMD's cards.
_COPIED_FROM = {("q8_0", "q8_0"): 64, ("f16", "f16"): 256, ("bf16", "bf16"): 256}
_SPLIT_CELLS, _SPLIT_TOKENS = 512, 8


@dataclass(frozen=True)
class Pass:
    """One micro-batch against a full cache."""

    cells: int
    tokens: int
    outputs: int
    cache_types: tuple[str, str]
    snapshots: int
    on_card: bool
    direct_attention: bool
    """The card can read a quantised cache without making an f16 copy of it."""
    keeps_all_rows: bool
    """The last block runs on every token, and not only on those that give logits."""
    streams: int = 1
    """Caches of `cells` each, when slots divide the context."""
    slots: int = 1
    """Each brings its own recurrent state to the batch."""
    replays: bool = False
    """A delta net is one step, which works on its state in place."""
    scratch: bool = False
    """Attention works outside the compute buffer, as on Vulkan."""


def trunk_buffers(geometry: Geometry, run: Pass) -> tuple[int, int]:
    """The compute buffers of the model itself, on the card and on the host."""
    sketch = _Sketch(geometry, run)
    hidden = sketch.embed()
    for block in geometry.trunk:
        is_last = block is geometry.trunk[-1]
        hidden = sketch.block(block, hidden, crop=is_last and not run.keeps_all_rows)
    return sketch.finish(hidden, crop=run.keeps_all_rows)


def head_buffers(geometry: Geometry, run: Pass) -> tuple[int, int]:
    """The compute buffers of the context that runs the head."""
    sketch, block = _Sketch(geometry, run), geometry.head[0]
    row = sketch.floats(geometry.width)
    ids = sketch.input(_FLOAT)
    if "nextn.embed_tokens.weight" in block.tensors:
        embedded = Node(row, [ids])
    else:
        embedded = sketch.unrotated(Node(row, [ids], "lookup"))
    joined = Node(2 * row, [_same(embedded), _same(Node(row, role="input"))])
    hidden = sketch.block(block, Node(row, [joined]), crop=False)
    # A draft vocabulary's logits are spread over whole rows, whose room is held from the start.
    blank = Node(_FLOAT * geometry.vocabulary * run.outputs, role="input")
    return sketch.finish(hidden, *[blank] * ("nextn.d2t" in block.tensors), crop=True)


def attention_scratch(geometry: Geometry, blocks: Iterable[Block], run: Pass) -> int:
    """On Vulkan: a block's cache as halves for a prompt, and a small batch's partial sums."""
    is_copied = run.tokens >= _COPIED_FROM.get(run.cache_types, math.inf)

    def taken(block: Block) -> int:
        copy = _HALF * run.cells * block.kv_heads * (geometry.key_size + geometry.value_size)
        sums = _FLOAT * _SPLIT_TOKENS * block.heads * (geometry.value_size + 2)
        return run.streams * (is_copied * copy + sums * math.ceil(run.cells / _SPLIT_CELLS))

    return max((taken(block) for block in blocks if run.scratch and block.kv_heads), default=0)


def _same(node: Node, *others: Node) -> Node:
    """An element-wise step, which overwrites an operand that nothing else needs."""
    return Node(node.size, [node, *others], "in place")


def _view(node: Node, *others: Node) -> Node:
    return Node(node.size, [node, *others], "view")


def _turned(node: Node) -> Node:
    """A Hadamard transform."""
    return _view(Node(node.size, [node]))


def _stored(*sources: Node) -> Node:
    """A write to a cache."""
    return Node(0, sources)


class _Sketch:
    def __init__(self, geometry: Geometry, run: Pass) -> None:
        self.geometry, self.run, self.graph = geometry, run, Graph()
        self.rows = run.tokens
        self.positions = self.input(4 * _FLOAT)
        self.slots = self.input(8), self.input(8)
        self.mask = self.input(_HALF * run.cells)
        self.state_ids, self.output_ids = Node(4, role="input"), Node(4, role="input")
        self._turned: dict[Node, Node] = {}

    def input(self, per_token: int) -> Node:
        return Node(per_token * self.run.tokens, role="input")

    def floats(self, width: int) -> int:
        return _FLOAT * width * self.rows

    def unrotated(self, rows: Node) -> Node:
        return _same(_turned(rows)) if TABLE in self.geometry.rotated else rows

    def embed(self) -> Node:
        """Tokens, vectors or a mix may come in, and the graph holds room for all three."""
        row = self.floats(self.geometry.width)
        tokens, mixed = (Node(row, [self.input(_FLOAT)], "lookup") for _ in range(2))
        hidden = self.unrotated(tokens)
        scattered = self.unrotated(mixed)
        mix = _view(Node(row, [Node(row, role="input")]), scattered, self.input(8))
        self.graph.expand(tokens, mixed, hidden, Node(row, role="input"), scattered, mix)
        return hidden

    def product(self, block: Block, name: str, node: Node, width: int = 0) -> Node:
        if name in block.rotated:
            node = self._turned.setdefault(node, _turned(_same(node)))
        return Node(self.floats(width or block.rows(name)), [node])

    def block(self, block: Block, hidden: Node, *, crop: bool) -> Node:
        normed = _same(hidden)
        self.graph.expand(normed)
        if block.kv_heads:
            mixed = self.attention(block, normed)
        else:
            mixed = self.delta_net(block, normed) if block.is_recurrent else normed
        if crop:
            mixed, hidden = self.cropped(mixed), self.cropped(hidden)
        hidden = _same(mixed, hidden)
        hidden = _same(self.feed_forward(block, _same(hidden)), hidden)
        self.graph.expand(hidden)
        return hidden

    def cropped(self, node: Node) -> Node:
        self.rows = self.run.outputs
        return Node(self.floats(self.geometry.width), [node, self.output_ids])

    def finish(self, hidden: Node, *others: Node, crop: bool) -> tuple[int, int]:
        hidden = _same(hidden)
        hidden.is_output = True
        if crop:
            hidden = self.cropped(hidden)
        if OUTPUT in self.geometry.rotated:
            hidden = _turned(_same(hidden))
        self.graph.expand(Node(self.floats(self.geometry.vocabulary), [hidden, *others]))
        return self.graph.buffers(on_card=self.run.on_card)

    def feed_forward(self, block: Block, node: Node) -> Node:
        used = self.geometry.number("expert_used_count")
        width = self.geometry.width
        if routed := used * (block.rows("ffn_up_exps") or block.rows("ffn_gate_up_exps")):
            halves = [Node(self.floats(routed), [node]) for _ in range(2)]
            experts = Node(self.floats(used * width), [Node(self.floats(routed), halves)])
            return Node(self.floats(width), [experts])
        halves = [self.product(block, name, node) for name in ("ffn_gate", "ffn_up")]
        return self.product(block, "ffn_down", Node(halves[1].size, halves), width)

    def attention(self, block: Block, node: Node) -> Node:
        geometry = self.geometry
        query_width = block.heads * geometry.key_size
        is_gated = block.rows("attn_q") == 2 * query_width
        both = self.product(block, "attn_q", node, query_width * (1 + is_gated))
        key = self.product(block, "attn_k", node, block.kv_heads * geometry.key_size)
        value = self.product(block, "attn_v", node, block.kv_heads * geometry.value_size)
        if is_gated and block not in geometry.head:
            self.graph.expand(both, key, value)

        def placed(width: int, projected: Node, norm: str) -> Node:
            copy = Node(self.floats(width), [projected, self.positions])
            return _same(copy) if norm in block.tensors else copy

        query = placed(query_width, both, "attn_q_norm.weight")
        key = placed(block.kv_heads * geometry.key_size, key, "attn_k_norm.weight")
        turns_keys, turns_values = (
            kind not in _UNQUANTIZED and geometry.key_size % 64 == 0
            for kind in self.run.cache_types
        )
        if turns_keys:
            query, key = _turned(query), _turned(key)
        value = _turned(value) if turns_values else value
        self.graph.expand(query, value, key)
        self.graph.expand(_stored(key, self.slots[0]), _stored(value, self.slots[1]))
        size = self.floats(block.heads * geometry.value_size)
        result = Node(size, [Node(size + self.f16_copy(block), [query, self.mask])], "view")
        if turns_values:
            result = _turned(result)
        if is_gated:
            result = _same(result, _same(Node(size, [both])))
        return self.product(block, "attn_output", result, geometry.width)

    def f16_copy(self, block: Block) -> int:
        """The room that CUDA's prefill kernel takes to unpack one block's whole cache."""
        geometry, run = self.geometry, self.run
        sizes = geometry.key_size, geometry.value_size * geometry.caches_values
        shares = block.heads // block.kv_heads
        is_direct = (
            run.direct_attention
            and sizes == (256, 256)
            and 4 <= shares <= 48
            and run.cache_types in (("q4_0", "q4_0"), ("q8_0", "q8_0"))
        )
        if is_direct or run.scratch or not run.on_card:
            return 0
        unpacked = (
            size for size, kind in zip(sizes, run.cache_types, strict=True) if kind != "f16"
        )
        return _HALF * run.streams * run.cells * block.kv_heads * sum(unpacked)

    def delta_net(self, block: Block, node: Node) -> Node:
        geometry = self.geometry
        channels = geometry.inner + 2 * geometry.inner_keys
        heads = geometry.number("ssm.time_step_rank")
        mixed = self.product(block, "attn_qkv", node, channels)
        gate = self.product(block, "attn_gate", node, geometry.inner)
        beta, alpha = (self.product(block, name, node, heads) for name in ("ssm_beta", "ssm_alpha"))
        self.graph.expand(mixed, gate, beta, alpha)
        if self.run.replays:
            result = Node(gate.size + mixed.size, [self.state_ids, mixed, alpha, beta])
            self.graph.expand(result)
        else:
            result = self.delta_rule(mixed, alpha, beta)
        gated = _view(_same(Node(gate.size, [result]), _same(_view(gate))))
        if "ssm_out" in block.rotated:  # the heads are regrouped first
            gated = _view(Node(gated.size, [gated]))
        return self.product(block, "ssm_out", gated, geometry.width)

    def delta_rule(self, mixed: Node, alpha: Node, beta: Node) -> Node:
        geometry = self.geometry
        history = Node(_FLOAT * geometry.conv_state * self.run.slots, [self.state_ids])
        window = Node(history.size + mixed.size, [history, mixed])
        state = Node(_FLOAT * geometry.state * self.run.slots, [self.state_ids])
        self.graph.expand(_stored(window), state)

        convolved = _same(Node(mixed.size, [window]))
        query, key = (Node(self.floats(geometry.inner_keys), [convolved]) for _ in range(2))
        operands = [query, key, convolved, _same(_view(alpha)), _same(_view(beta)), state]
        result = Node(self.floats(geometry.inner) + state.size * (1 + self.run.snapshots), operands)
        self.graph.expand(_stored(result))
        return result
