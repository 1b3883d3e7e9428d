"""A thin layer over llama-cpp-python's C bindings. Only the worker process imports it."""

import ctypes
import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

llama: Any = importlib.import_module("llama_cpp")  # whichever the build brings

Logits = NDArray[np.float32]

MAX_WIDTH = 8
_BATCH, _MICRO_BATCH = 2048, 512  # llama-server's
_RECURRENT_PART = 1  # LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


class Engine:
    """A loaded model."""

    def __init__(
        self,
        model: str,
        key_type: str,
        value_type: str,
        threads: int,
        gpu_layers: int,
        vocab_only: bool = False,
    ) -> None:
        llama.llama_backend_init()
        self.defaults = llama.llama_context_default_params()
        if (self.defaults.n_batch, self.defaults.type_k) != (_BATCH, llama.GGML_TYPE_F16):
            raise RuntimeError("the bindings do not match this build's llama.h")
        self.defaults.type_k = getattr(llama, f"GGML_TYPE_{key_type.upper()}")
        self.defaults.type_v = getattr(llama, f"GGML_TYPE_{value_type.upper()}")
        self.defaults.n_threads = self.defaults.n_threads_batch = threads
        self.defaults.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self.defaults.swa_full = True
        parameters = llama.llama_model_default_params()
        parameters.n_gpu_layers = gpu_layers
        parameters.vocab_only = vocab_only
        self.model = llama.llama_model_load_from_file(
            model.encode(errors="surrogateescape"), parameters
        )
        if not self.model:
            raise RuntimeError(f"cannot load {model}")
        self.vocab = llama.llama_model_get_vocab(self.model)
        self.vocab_size: int = llama.llama_vocab_n_tokens(self.vocab)
        self.is_recurrent: bool = llama.llama_model_is_hybrid(
            self.model
        ) or llama.llama_model_is_recurrent(self.model)

    @property
    def first_tokens(self) -> list[int]:
        """What the model expects at the start of a sequence: its BOS token, or nothing."""
        wanted = llama.llama_vocab_get_add_bos(self.vocab)
        return [llama.llama_vocab_bos(self.vocab)] if wanted else []

    def tokenize(self, text: str, *, special: bool = True) -> list[int]:
        data = text.encode()
        ids = (llama.llama_token * (3 * len(data) + 8))()  # a space may become three byte tokens
        count = llama.llama_tokenize(self.vocab, data, len(data), ids, len(ids), special, False)
        return list(ids[:count])

    def text(self, tokens: Sequence[int]) -> str:
        piece, data = ctypes.create_string_buffer(1024), b""
        for token in tokens:
            size = llama.llama_token_to_piece(self.vocab, token, piece, len(piece), 0, True)
            data += piece.raw[: max(size, 0)]
        return data.decode(errors="replace")

    @contextmanager
    def sequence(
        self, length: int, snapshots: int = 0, outputs: int = MAX_WIDTH
    ) -> Iterator["Decoder"]:
        """A context for `length` tokens, whose recurrent state can go back `snapshots` of them."""
        self.defaults.n_ctx, self.defaults.n_rs_seq = length, snapshots
        self.defaults.n_outputs_max = self.defaults.n_outputs_max_per_seq = outputs
        context = llama.llama_init_from_model(self.model, self.defaults)
        if not context:
            raise RuntimeError(f"cannot make a context of {length} tokens")
        batch = llama.llama_batch_init(_BATCH, 0, 1)
        try:
            yield Decoder(self, context, batch)
        finally:
            llama.llama_batch_free(batch)
            llama.llama_free(context)


class Decoder:
    """One sequence, and how far it has come."""

    def __init__(self, engine: Engine, context: Any, batch: Any) -> None:
        self._engine, self._context, self._batch = engine, context, batch
        self._memory = llama.llama_get_memory(context)
        self._mark: tuple[int, Any] = (0, None)
        self.position = 0

    def prefill(self, tokens: Sequence[int], *, like_server: bool = False) -> None:
        """The server breaks a recurrent model's prompt twice near its end, for checkpoints."""
        stops = [len(tokens)]
        if like_server and self._engine.is_recurrent:
            stops[:0] = [len(tokens) - 4 - _MICRO_BATCH, len(tokens) - 4]
        done = 0
        for stop in stops:
            while done < stop:
                part = tokens[done : min(stop, done + _BATCH)]
                self.decode(part, outputs=1)
                done += len(part)

    def decode(self, tokens: Sequence[int], outputs: int | None = None) -> None:
        """Run one batch to its end, computing logits for its last `outputs` tokens, or for all."""
        batch = self._batch
        batch.n_tokens = len(tokens)
        for i, token in enumerate(tokens):
            batch.token[i], batch.pos[i] = token, self.position + i
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
            batch.logits[i] = outputs is None or i >= len(tokens) - outputs
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        llama.llama_synchronize(self._context)
        self.position += len(tokens)

    def logits(self, row: int = -1) -> Logits:
        pointer = llama.llama_get_logits_ith(self._context, row)
        return np.ctypeslib.as_array(pointer, (self._engine.vocab_size,)).copy()

    def clear(self) -> None:
        llama.llama_memory_clear(self._memory, True)
        self.position = 0

    def roll_back(self, position: int) -> bool:
        """Drop the tokens from `position` on, as the server drops a rejected draft."""
        if not llama.llama_memory_seq_rm(self._memory, 0, position, -1):
            return False
        self.position = position
        return True

    def mark(self) -> None:
        """Remember this point, so that a deep prompt is read once however often we return."""
        state = None
        if self.position and self._engine.is_recurrent:
            size = llama.llama_state_seq_get_size_ext(self._context, 0, _RECURRENT_PART)
            state = (ctypes.c_uint8 * size)()
            llama.llama_state_seq_get_data_ext(self._context, state, size, 0, _RECURRENT_PART)
        self._mark = (self.position, state)

    def return_to_mark(self) -> None:
        position, state = self._mark
        restored = state is None or llama.llama_state_seq_set_data_ext(
            self._context, state, len(state), 0, _RECURRENT_PART
        )
        if not (restored and self.roll_back(position)):
            raise RuntimeError(f"cannot return to position {position}")
