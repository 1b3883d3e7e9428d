"""A text for when the user has none: what the reference itself replies."""

from pathlib import Path

from gguf_graft.engine.builds import Build
from gguf_graft.measure.drafting import continuation
from gguf_graft.measure.prompts import questions
from gguf_graft.progress import Observer
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import ServeSettings

_LONGEST_REPLY = 256
_CONTEXT = 2048


def write_replies(
    settings: ServeSettings, build: Build, path: Path, tokens: int, observer: Observer
) -> None:
    """`tokens` tokens, unless the built-in questions run out first.

    They are sampled, with fixed seeds: greedy text would hold only what is easy to predict.
    """
    text = ""
    plain = settings.plain().with_ctx(min(_CONTEXT, settings.serving.ctx))
    with start_server(plain, build) as server:
        client = server.client
        for seed, question in enumerate(questions()):
            count = len(client.post("/tokenize", {"content": text}, "tokens")["tokens"])
            if count > tokens:
                break
            observer.progress("The reference writes", count, tokens)
            prompt = client.render(question)
            reply = continuation(client, prompt, _LONGEST_REPLY, temperature=1, seed=seed)
            text += reply.text.replace("\0", "") + "\n\n"
    path.write_text(text, "utf-8")
