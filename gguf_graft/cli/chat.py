"""The chat in a terminal.

The terminal stays raw throughout, so Ctrl-C is a key. As a signal it would also reach the server.
"""

import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing

from prompt_toolkit import PromptSession
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory
from prompt_toolkit.input import Input
from prompt_toolkit.input.typeahead import store_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from rich.console import Console
from rich.text import Text

from gguf_graft.cli import output
from gguf_graft.cli.render.chat import ReplyView, summary
from gguf_graft.errors import ServerError
from gguf_graft.host import cache
from gguf_graft.measure.completions import Completion
from gguf_graft.workflows.chat import Conversation

_HELP = """\
Enter         Send
Alt-Enter     Begin a new line; so does Ctrl-J. Text within \"\"\" may have several lines too
Up, Ctrl-R    Recall and search earlier messages
Ctrl-C        Stop a reply, or clear the line
/think on|off Let the model think before it replies, or not
/clear        Forget the conversation
/bye, Ctrl-D  Leave"""
_QUOTES = '"""'
_FRAME_SECONDS = 0.1


def chat(conversation: Conversation, is_alive: Callable[[], bool]) -> None:
    """Until the user leaves. An error of a server that `is_alive` ends only that reply."""
    history = cache.home() / "chat-history"
    history.parent.mkdir(parents=True, exist_ok=True)
    history.touch(0o600)
    session: PromptSession[str] = PromptSession(
        ">>> ",
        history=FileHistory(history),
        key_bindings=_keys(),
        multiline=True,
        prompt_continuation="... ",
        placeholder=[("fg:ansibrightblack", "Send a message. /help lists the keys, /bye leaves.")],
    )
    console = Console()
    with session.input.raw_mode():
        while True:
            try:
                text = session.prompt(handle_sigint=False).strip()
            except EOFError:
                return
            if text.lower() in ("/bye", "/exit", "/quit"):
                return
            if re.fullmatch(r"/(\?|[a-z]+( \w+)?)", text.lower()):
                _remark(console, _obey(text.lower(), conversation))
            elif text := _unquoted(text):
                try:
                    exchange(conversation, text, console, session.input)
                except ServerError as error:
                    if not is_alive():
                        raise
                    output.print_error(error.kind, error.message, error.hint, as_json=False)


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.text.startswith(_QUOTES) and buffer.text.count(_QUOTES) == 1:
            buffer.insert_text("\n")
        else:
            buffer.text = buffer.text.encode(errors="replace").decode()  # for the history's file
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    @keys.add("c-j")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("c-c", filter=~is_searching)
    def clear(event: KeyPressEvent) -> None:
        event.current_buffer.reset()

    return keys


def _unquoted(text: str) -> str:
    is_quoted = text.startswith(_QUOTES) and text.endswith(_QUOTES)
    return text[len(_QUOTES) : -len(_QUOTES)].strip("\n") if is_quoted else text


def _obey(command: str, conversation: Conversation) -> str:
    if command == "/clear":
        conversation.turns.clear()
        return "The conversation is forgotten."
    if command in ("/think on", "/think off"):
        conversation.thinks = command == "/think on"
        return f"Thinking is {command.split()[1]}."
    return _HELP


def exchange(conversation: Conversation, text: str, console: Console, keyboard: Input) -> None:
    """Show the reply to `text`. Other keys than Ctrl-C are kept for the next prompt."""
    reply, remembered = Completion(), len(conversation.turns)
    stop, done = threading.Event(), Future[None]()

    def listen() -> None:
        nonlocal reply
        try:
            with closing(conversation.ask(text)) as stream:
                for so_far in stream:
                    if stop.is_set():
                        break
                    reply = so_far
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    # Not an executor's thread, which would keep the program from ending while a server is silent.
    threading.Thread(target=listen, daemon=True).start()
    with ReplyView(console) as view:
        while not stop.is_set() and not wait([done], _FRAME_SECONDS).done:
            for press in keyboard.read_keys():
                if press.key == Keys.ControlC:
                    stop.set()
                else:
                    store_typeahead(keyboard, [press])
            view.show(reply)
        view.show(reply, is_whole=True)
    facts = [*summary(reply), *["stopped"] * stop.is_set()]
    if not stop.is_set():
        done.result()
    if forgotten := remembered - len(conversation.turns):
        facts.append(f"{forgotten} of the oldest turns forgotten for lack of context")
    conversation.remember(text, reply)
    _remark(console, ", ".join(facts))


def _remark(console: Console, text: str) -> None:
    console.print(Text(f"{text}\n", "dim"))
