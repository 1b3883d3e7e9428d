"""`graft recipe list`, `show` and `run`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

import gguf_graft as graft
from gguf_graft.cli import output
from gguf_graft.cli.watch import watching
from gguf_graft.errors import InputError
from gguf_graft.format.plain import jsonable

Name = Annotated[str, typer.Argument(metavar="NAME|FILE", help="A shipped recipe, or a TOML file.")]


def list_recipes(as_json: output.JsonOption = False) -> None:
    """List the recipes that ship with graft.

    Example: graft recipe list
    """
    from gguf_graft.recipe.catalog import shipped_recipes

    rows = [(name, graft.load_recipe(name).description) for name in shipped_recipes()]
    if as_json:
        output.print_json({"recipes": [{"name": name, "description": text} for name, text in rows]})
    else:
        output.table(rows)


def show(
    name: Name,
    toml: Annotated[
        bool, typer.Option("--toml", help="Print the file, to start your own.")
    ] = False,
    as_json: output.JsonOption = False,
) -> None:
    """Show what a recipe reads, does and expects.

    Example: graft recipe show bonsai-2
    """
    from gguf_graft.recipe.catalog import recipe_path
    from gguf_graft.storage.documents import read_text

    recipe = graft.load_recipe(name)
    if as_json:
        output.print_json(recipe)
        return
    if toml:
        output.block(read_text(recipe_path(name), "").rstrip())
        return

    def settings(table: object) -> str:
        values = jsonable(table).items()
        return ", ".join(f"{key} {value}" for key, value in values if value not in (None, [], {}))

    output.line(f"{recipe.name}: {recipe.description}")
    rows = []
    for key, checkpoint in recipe.checkpoints.items():
        rows.append((key, f"checkpoint: {checkpoint.location}"))
        for file, known in checkpoint.files.items():
            rows.append(("", f"{file}, {output.size(known.size)}, sha256 {known.sha256}"))
    for key, text in [
        *((key, f"input: {wanted.location}") for key, wanted in recipe.inputs.items()),
        *((key, settings(step).removeprefix("action ")) for key, step in recipe.steps.items()),
    ]:
        rows.append((key, text))
        if pin := recipe.pin(key):
            rows.append(("", f"{output.size(pin.size)}, sha256 {pin.sha256}"))
    output.table([*rows, ("serve", settings(recipe.serve))])


def run(
    name: Name,
    folder: Annotated[
        Path | None,
        typer.Argument(metavar="[DIR]", help="Where the files go. By default, the recipe's name."),
    ] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="NAME=PATH", help="Use your own copy. May be repeated."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what is left to do; fetch and write nothing.")
    ] = False,
    force: output.ForceOption = False,
    as_json: output.JsonOption = False,
) -> None:
    """Fetch what a recipe needs, do its steps and verify each. Run it again to resume.

    Example: graft recipe run bonsai-2 --input trunk=Ternary-Bonsai-2-27B-PTQ1_0.gguf
    """
    from gguf_graft.recipe.catalog import recipe_path, shipped_recipes
    from gguf_graft.workflows.recipe import RecipeRun

    places = {key: place for key, _, place in (text.partition("=") for text in inputs or [])}
    if not all(places.values()):
        raise InputError("--input takes NAME=PATH", "Write it like --input trunk=model.gguf.")
    with watching() as watcher:
        job = RecipeRun(name, folder, inputs=places, force=force, observer=watcher)
        if dry_run:
            plan = {"pending": job.pending, "finished": list(job.finished), "space": job.space}
            if as_json:
                output.print_json({"recipe": job.recipe.name, "model": job.model, **plan})
            else:
                output.line(f"To do: {', '.join(job.pending) or 'nothing'}.")
                output.line(f"That needs {output.size(job.space)} in {job.folder}, which is free.")
            return
        report = graft.RecipeReport(job.recipe.name, job.model, [])
        for step in job.steps():
            watcher.clear()
            report.steps.append(step)
            if not as_json:
                output.findings(step.findings)
                what = step.path or "without its head, the model is the trunk"
                state = " (already done)" if step.skipped else ""
                output.line(f"{step.name}: {what}, {output.size(step.size)}{state}")
                if step.expected:
                    output.line(f"  sha256 {step.sha256}, as the recipe expects")
                elif step.equivalent:
                    output.line(f"  sha256 {step.sha256}: the expected weights, other metadata")
                else:
                    output.line("  The recipe expects no hash. To pin it, add under [expected]:")
                    pin = f'size = {step.size}, sha256 = "{step.sha256}"'
                    output.line(f'  "{step.name}" = {{ {pin} }}')
                    if step.weights_sha256:
                        output.line("  To let its metadata differ, add to the step:")
                        output.line(f'  weights_sha256 = "{step.weights_sha256}"')
    if as_json:
        output.print_json(report)
    else:
        own = [] if name.lower() in shipped_recipes() else ["--recipe", str(recipe_path(name))]
        output.line(f"To serve it: {shlex.join(['graft', 'serve', str(job.model), *own])}")


def group() -> typer.Typer:
    recipes = typer.Typer(
        help="List, show or run recipes, which make a model from pinned inputs.\n\n"
        "Example: graft recipe run bonsai-2 --json"
    )
    recipes.command("list")(list_recipes)
    recipes.command()(show)
    recipes.command()(run)

    @recipes.callback()
    def options(as_json: Annotated[bool, typer.Option("--json", hidden=True)] = False) -> None:
        if as_json:
            raise InputError("--json goes last", "Write it like `graft recipe list --json`.")

    return recipes
