"""The engine's draft graph on given inputs. This runs in a child, on a build's bindings."""

import ctypes

import llama_cpp as llama
import numpy as np


def main(model, tokens, states, origin, steps):
    """First drafts at every position; then the later drafts of the round that began at `origin`."""
    llama.llama_backend_init()
    how = llama.llama_model_default_params()
    how.load_mtp = True
    loaded = llama.llama_model_load_from_file(str(model).encode(), how)
    settings = llama.llama_context_default_params()
    settings.ctx_type, settings.n_threads, settings.n_threads_batch = 1, 1, 1
    settings.n_ctx = 256
    context = llama.llama_init_from_model(loaded, settings)
    llama.llama_set_embeddings_nextn(context, True, True)
    size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(loaded))
    width, batch = states.shape[1], llama.llama_batch_ext_init(context)

    def decode(position, state):
        state = np.ascontiguousarray(state, np.float32)
        llama.llama_batch_ext_clear(batch)
        index = llama.llama_batch_ext_add_token(batch, 0, int(tokens[position]))
        row = llama.llama_embd(state.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, width)
        assert llama.llama_batch_ext_set_embd_state(batch, index, row)
        llama.llama_batch_ext_set_pos(batch, index, (llama.llama_pos * 4)(*[position] * 4))
        llama.llama_batch_ext_set_output_logits(batch, index, True)
        assert llama.llama_process(context, llama.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
        logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(context, 0), (size,))
        output = np.ctypeslib.as_array(llama.llama_get_embeddings_nextn_ith(context, 0), (width,))
        return logits.tolist(), output.copy()

    for position in range(origin + 1):
        logits, output = decode(position, states[position - 1] * (position > 0))
        yield {"step": 0, "position": position, "logits": logits}
    for step in range(1, steps):
        logits, output = decode(origin + step, output)
        yield {"step": step, "position": origin + step, "logits": logits}
