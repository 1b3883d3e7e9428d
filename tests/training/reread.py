"""Stored rows, read again by the engine one at a time. This runs in a child."""

import numpy as np

from gguf_graft.measure.bindings.decoder import Engine, llama


def main(model, rows):
    engine = Engine(str(model), "f16", "f16", 1, 0)
    for row in rows:
        with engine.sequence(512, outputs=512) as decoder:
            llama.llama_set_embeddings_nextn(decoder._context, True, True)
            decoder.decode(row.tokens.tolist())
            pointer = llama.llama_get_embeddings_nextn(decoder._context)
            states = np.ctypeslib.as_array(pointer, row.states.shape).copy()
        yield {
            "text": engine.text(row.prompt),
            "ends": sum(llama.llama_vocab_is_eog(engine.vocab, token) for token in row.prompt),
            "error": float(np.linalg.norm(states - row.states) / np.linalg.norm(states)),
        }
