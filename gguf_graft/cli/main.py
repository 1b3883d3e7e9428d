"""The `graft` command: the list of commands, and the one place where errors become exit codes."""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NoReturn

import typer

from gguf_graft import __version__
from gguf_graft.cli import interrupts, output
from gguf_graft.cli.commands import (
    build,
    convert,
    demo,
    files,
    heads,
    measure,
    models,
    quality,
    recipes,
    release,
    serve,
    train,
    upkeep,
)
from gguf_graft.cli.commands import run as running
from gguf_graft.cli.interrupts import EXIT_INTERRUPTED
from gguf_graft.errors import CheckFailed, GraftError

EXIT_CHECK_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_BROKEN_PIPE = 141

_CONTEXT: dict[str, Any] = {"help_option_names": ["-h", "--help"]}
_PANELS: dict[str, list[Any]] = {
    "Start here": [running.run, serve.serve, heads.merge, train.train],
    "Your models": [models.pull, models.list_, models.rm],
    "Examine and change any GGUF": [
        *(files.inspect, files.diff, files.edit, files.repack, convert.convert),
        *(heads.extract, heads.strip),
    ],
    "Build and tune": [
        *(build.build_fork, serve.worker, demo.demo),
        *(upkeep.fit, upkeep.tune, upkeep.doctor, upkeep.builds),
    ],
    "Measure": [measure.probe, measure.identity, measure.numerics, upkeep.check],
    "Publish": [
        *(release.audit, quality.fidelity, quality.evaluate, quality.rescore),
        *(release.report, release.pack),
    ],
}
_NAMES: dict[Any, str] = {quality.evaluate: "eval", models.list_: "list"}


def _print_version(wanted: bool) -> None:
    if wanted:
        output.line(f"graft {__version__}")
        raise typer.Exit


def _root(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """GGUF surgery: graft a multi-token-prediction head onto a model, serve it, prove the result.

    `graft help COMMAND` shows a command's options.

    Exit codes: 0 done, 1 a check failed, 2 bad input or usage, 130 interrupted.
    """
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


def build_app() -> typer.Typer:
    """The application. Command modules import what they need only when a command runs."""
    app = typer.Typer(
        pretty_exceptions_enable=False,
        context_settings=_CONTEXT,
    )
    app.callback(invoke_without_command=True)(_root)
    for panel, listed in _PANELS.items():
        for command in listed:
            app.command(_NAMES.get(command), rich_help_panel=panel)(command)
    app.add_typer(recipes.group(), name="recipe", rich_help_panel="Your models")
    return app


def commands(root: Any = None, path: str = "graft") -> Iterator[tuple[str, Any]]:
    """The program and then each of its commands, with the words that reach it."""
    command = root or typer.main.get_command(build_app())
    for parameter in command.get_params(command.context_class(command, **_CONTEXT)):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""  # or --help would show <bool> beside it
    yield path, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def run(argv: Sequence[str]) -> int:
    """Run one command and return its exit code."""
    args = [*argv[1:], "--help"] if argv and argv[0] == "help" else list(argv)
    own = args[: args.index("--")] if "--" in args else args
    as_json = "--json" in own
    output.begin(args)

    def fail(code: int, kind: str, message: str, hint: str = "") -> int:
        if interrupts.pressed:  # the error is that of a child that got the same Ctrl-C
            code, kind, message, hint = EXIT_INTERRUPTED, "Interrupted", "interrupted", ""
        output.print_error(kind, message, hint, as_json)
        return code

    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: output.note(message)
            code = dict(commands())["graft"](args, prog_name="graft", standalone_mode=False) or 0
    except GraftError as error:
        code = EXIT_CHECK_FAILED if isinstance(error, CheckFailed) else EXIT_BAD_INPUT
        return fail(code, error.kind, error.message, error.hint)
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        hint = f"See `{context.command_path if context else 'graft'} --help`."
        parameters = context.command.params if context else []
        names = [parameter.name for parameter in parameters]
        message, is_option = error.format_message(), hasattr(error, "option_name")
        glued = [word for word in own if re.fullmatch("-c[a-z]+", word)]
        if glued:  # the parser reads -ctk as -c tk
            message, is_option = f"No such option: {glued[0]}", True
        valued = [each for each in parameters if not getattr(each, "is_flag", True)]
        if "--" in args and any(set(own[-1:]) & set(option.opts) for option in valued):
            message = f"{own[-1]} needs a value, and took `--` for it"
        elif is_option and {"server_args", "words"} & set(names):
            hint = f"Put llama-server's own options after `--`, as in `-- -ub 64`. {hint}"
        return fail(EXIT_BAD_INPUT, "UsageError", message, hint)
    except (KeyboardInterrupt, typer.Abort):
        code = EXIT_INTERRUPTED
    except SystemExit as stop:
        # typer answers a closed pipe with exit 1, which here would mean that a check failed.
        if not isinstance(stop.__context__, BrokenPipeError):
            raise
        return EXIT_BROKEN_PIPE
    except OSError as error:
        where = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str) else ""
        hint = "Check the path, its permissions and the free space."
        return fail(EXIT_BAD_INPUT, "OSError", f"{where}{error.strerror or error}", hint)
    except MemoryError:
        hint = "Close other programs, or raise the limit that this one runs under."
        return fail(EXIT_BAD_INPUT, "OSError", "out of memory", hint)
    except Exception:
        if not interrupts.pressed:
            raise
    if interrupts.pressed or code == EXIT_INTERRUPTED:
        return fail(EXIT_INTERRUPTED, "Interrupted", "interrupted")
    return int(code)


def main() -> NoReturn:
    """The console script."""
    interrupts.exit_with(lambda: run(sys.argv[1:]))
