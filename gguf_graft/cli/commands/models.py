"""`graft pull`, `list` and `rm`."""

from typing import Annotated

import typer

from gguf_graft.cli import options, output
from gguf_graft.cli.watch import watching


def pull(model: options.Model, as_json: output.JsonOption = False) -> None:
    """Download or make a model, or bring it up to date, and print its path. It resumes.

    Example: graft pull hf://prism-ml/Ternary-Bonsai-2-27B-gguf:PTQ1_0
    """
    from gguf_graft.storage import open_model
    from gguf_graft.workflows.naming import fetch, quoted

    with watching() as watcher:
        path = fetch(model, watcher, renew=True)
    size = open_model(path).size
    if as_json:
        output.print_json({"path": path, "size": size})
    else:
        output.line(path)
        output.note(f"{output.size(size)}. To chat: graft run {quoted(model, path)}")


def list_(as_json: output.JsonOption = False) -> None:
    """List the models that are on this machine, in the Hub's cache and in graft's.

    Example: graft list
    """
    from gguf_graft.workflows.pulled import list_models

    models = list_models()
    rows = [
        (m.name, output.size(m.size), m.modified[:16], m.origin + " (in part)" * (not m.complete))
        for m in models
    ]
    if as_json:
        output.print_json({"models": models})
    elif models:
        output.table([("name", "size", "modified", "from"), *rows], "<>")
    else:
        output.note("There are none yet. `graft pull` takes any name from `graft recipe list`.")


def rm(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A name or an address from `graft list`.",
            autocompletion=options.model_names,
        ),
    ],
    as_json: output.JsonOption = False,
) -> None:
    """Remove a pulled model. Files of your own are never touched.

    Example: graft rm smollm2
    """
    from gguf_graft.workflows.pulled import remove_model

    freed = remove_model(model)
    if as_json:
        output.print_json({"removed": model, "freed": freed})
    else:
        output.line(f"Removed {model}, which freed {output.size(freed)}")
