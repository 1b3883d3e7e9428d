"""`graft run`, on the real server. Only text that no model can be made to say is scripted."""

import io
import json
import os
import re
import select
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest
from rich.console import Console

from gguf_graft.cli.render.chat import ReplyView
from gguf_graft.errors import ServerError
from gguf_graft.measure.completions import Completion
from gguf_graft.serving.client import Client
from gguf_graft.workflows.chat import Conversation
from tests.builders import DONOR, TRUNK

ESCAPES = "a\x1b]0;title\x07 \x9b2J\r b &#13;&#x202e; <http://x/%1b%5b2J> [c](http://y) [red]d"
MARKDOWN = """\
# Title

Roses are **red**,
List<int> is `blue`.

1. one

2. two

```python
a = 1

b = 2
```

| x | y |
|---|---|
| 1 | 2 |

[1]: a-source
"""


@pytest.fixture
def piped(monkeypatch):
    def pipe(data: bytes) -> None:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))

    pipe(b"")
    return pipe


@pytest.fixture
def scripted():
    """A server that thinks and then says ESCAPES. It keeps the requests."""

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_) -> None:
            pass

        def do_GET(self) -> None:
            self.send_error(404)

        def do_POST(self) -> None:
            server.heard.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()
            deltas = [{"reasoning_content": "Hmm."}, {"content": ESCAPES}]
            for delta, reason in zip(deltas, [None, server.ending], strict=True):
                event = {"choices": [{"delta": delta, "finish_reason": reason}]}
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.heard, server.ending = [], "stop"
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def shown(reply: Completion, step: int, **how) -> str:
    """What stays on the screen, when the reply comes `step` characters at a time."""
    console = Console(file=io.StringIO(), width=60, **how)
    with ReplyView(console) as view:
        for end in range(0, len(reply.content), step):
            view.show(Completion(reply.content[:end], reply.reasoning))
        view.show(reply, is_whole=True)
    return console.file.getvalue()


def test_markdown_is_the_same_however_it_arrives():
    reply = Completion(MARKDOWN, "Let me **see**.")
    lines = [line.strip() for line in shown(reply, 1).splitlines() if line.strip()]
    assert lines == [line.strip() for line in shown(reply, 999).splitlines() if line.strip()]
    assert lines[:8] == [
        *("Thinking: Let me **see**.", "Title", "Roses are red,", "List<int> is blue."),
        *("1 one", "2 two", "a = 1", "b = 2"),
    ]
    assert lines[-1] == "[1]: a-source" and "|" not in "".join(lines)


def test_no_text_of_a_model_is_an_escape():
    text = shown(Completion(ESCAPES, ESCAPES), 7, force_terminal=True, color_system="standard")
    ours = r"\r?\x1b\[(?:[\d;]*m|\?25[hl]|2K|1A)|\n"
    assert re.sub(ours, "", text).rstrip("\r").isprintable()
    assert "\\x1b]0;title" in text and "[red]d" in text


def test_a_prompt_and_a_pipe_get_the_reply_alone(scripted, command, piped):
    piped("Привет\r\n".encode("utf-16"))
    done = command("run", scripted.url, "Sum", "up:", "--system", "Be brief.", "--no-think")
    assert done.out.startswith("a\\x1b]0;title\\x07 \\x9b2J\\r b") and done.err == ""
    [request] = scripted.heard
    asked = "Sum up:\n\n" + "Привет"
    assert [turn["content"] for turn in request["messages"]] == ["Be brief.", asked]
    assert request["chat_template_kwargs"] == {"enable_thinking": False}

    reply = command("run", scripted.url, "Hi", "--json").json
    assert (reply["content"], reply["reasoning"]) == (ESCAPES, "Hmm.")
    assert command("run", scripted.url).refused("there is no prompt")
    assert command("run", scripted.url, "Hi", "-c", "512").refused("does not apply")
    scripted.ending = None
    assert command("run", scripted.url, "Hi").refused("broke off")


def test_the_sampling_follows_the_thinking(scripted):
    conversation = Conversation(Client(scripted.url), no_thinking={"temperature": 0.7})
    for conversation.thinks in (None, True, False):
        list(conversation.ask("Hi"))
    assert [request.get("temperature") for request in scripted.heard] == [None, None, 0.7]


def test_a_file_answers_a_prompt(fork, command, piped, thinking):
    options = ["--server", fork.bin_dir, "-c", "512", "--tokens", "24", "--draft", "1"]
    reply = command("run", DONOR, "Explain mean.", *options, "--json", "--", "--temp", "0").json
    assert reply["content"].strip() and reply["drafts"]["accepted"] > 0
    done = command("run", DONOR, "Explain mean.", *options, "--", "--ignore-eos", *thinking)
    assert (done.code, done.out) == (0, "\n") and "while the model was thinking" in done.err


def test_a_full_context_forgets_only_as_much_as_helps(serving):
    conversation = Conversation(Client(serving()), tokens=2)
    for number in range(8):
        conversation.remember(f"Question {number}", Completion("word " * 60))
    with pytest.raises(ServerError, match="context"):
        list(conversation.ask("word " * 999))
    assert len(conversation.turns) == 8
    assert list(conversation.ask("And now?"))[-1].finish_reason
    assert 0 < len(conversation.turns) < 8
    assert conversation.turns[-1][0]["content"] == "Question 7"


@contextmanager
def terminal(*arguments):
    """`graft run` on a terminal that it controls. Gives it, and a way to type and await a text."""
    import fcntl
    import termios

    def take_terminal() -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    def type_(keys: str, awaited: str) -> str:
        os.write(ours, keys.encode())
        seen = b""
        while not re.search(awaited.encode(), seen, re.DOTALL):
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 1 << 16)
        return seen.decode(errors="replace")

    ours, theirs = os.openpty()
    with subprocess.Popen(
        [sys.executable, "-m", "gguf_graft", "run", *arguments],
        env={**os.environ, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
        start_new_session=True,
        preexec_fn=take_terminal,
        **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
    ) as process:
        os.close(theirs)
        try:
            yield process, type_
        finally:
            process.kill()
            os.close(ours)


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_ctrl_c_stops_a_reply_and_not_the_server(fork, home):
    with terminal(TRUNK, "--server", fork.bin_dir, "--", "--ignore-eos") as (process, type_):
        assert "`graft run sapling` gets it with one" in type_("", ">>>")
        [server] = psutil.Process(process.pid).children()
        for question in ("Explain mean.\r", "Explain median.\r"):
            type_(question, r"\x1b\[2K.*[a-z]{3}")  # a word of the reply, in any style
            type_("\x03", r"stopped.*>>>")
        process.terminate()
        assert process.wait() == 130 and not server.is_running()


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_lines_history_and_commands(scripted, home):
    with terminal(scripted.url) as (process, type_):
        type_("", ">>>")
        screen = type_("junk\x03one\x1b\rtwo\r", "tokens.*>>>")
        assert "Thinking: Hmm." in screen and "\x1b]0;" not in screen
        type_('"""a\rb"""\r', "tokens.*>>>")
        type_("/clear\r", "forgotten.*>>>")
        type_("\x12one", "two")
        type_("\r", "two")
        type_("\r", "tokens.*>>>")
        type_("\x04", "")
        assert process.wait() == 0
    assert [[turn["content"] for turn in each["messages"]] for each in scripted.heard] == [
        ["one\ntwo"],
        ["one\ntwo", ESCAPES, "a\nb"],
        ["one\ntwo"],
    ]
    assert (home / "chat-history").stat().st_mode & 0o077 == 0
