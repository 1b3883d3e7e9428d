"""Commands that make and check a release."""

import typer

from gguf_graft.cli import recipes

_PANEL = "Publish"


def register(app: typer.Typer) -> None:
    recipes.register(app, _PANEL)
