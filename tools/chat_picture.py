"""Write docs/chat.svg: a real chat with the smollm2 recipe's model, as `graft run` shows it.

python -m tools.chat_picture
"""

import io
import re
from pathlib import Path

from prompt_toolkit.input import DummyInput
from rich.console import Console
from rich.text import Text

from gguf_graft.cli.chat import exchange
from gguf_graft.cli.commands.run import started
from gguf_graft.workflows.chat import Conversation
from gguf_graft.workflows.options import Launch

PICTURE = Path(__file__).resolve().parents[1] / "docs/chat.svg"
MODEL = "smollm2"
QUESTIONS = ("What is the capital of France?", "Write a short Python function to reverse a string.")


def picture() -> str:
    console = Console(file=io.StringIO(), record=True, width=88)
    console.print(Text(f"$ graft run {MODEL} -- --temp 0", "bold"))
    launch = Launch(server_args=["--temp", "0"])
    with started(MODEL, launch, sized=True, advises=False) as (client, _):
        conversation = Conversation(client)
        for question in QUESTIONS:
            console.print(Text(f">>> {question}"))
            exchange(conversation, question, console, DummyInput())
    # Without the web font, the picture fetches nothing.
    return re.sub(r"@font-face \{.*?\}", "", console.export_svg(title="graft"), flags=re.DOTALL)


if __name__ == "__main__":
    PICTURE.write_text(picture(), "utf-8")
