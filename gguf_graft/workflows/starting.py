"""From any name to the settings that `serve` and `run` start with."""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from gguf_graft.engine.fork import SERVER_ONLY, build_fork
from gguf_graft.errors import InputError
from gguf_graft.host.jobs import python_command
from gguf_graft.host.programs import child
from gguf_graft.progress import SILENT, Observer
from gguf_graft.serving.memory.buffers import Footprint
from gguf_graft.serving.memory.fit import unmodelled
from gguf_graft.serving.settings import ServeSettings
from gguf_graft.storage import Model
from gguf_graft.workflows import naming
from gguf_graft.workflows.launch import fit
from gguf_graft.workflows.options import Launch


def pulled_settings(
    name: str,
    launch: Launch,
    observer: Observer,
    *,
    sized: bool = True,
    pulls: bool = True,
    check: Callable[[ServeSettings], object] = lambda _: None,
) -> ServeSettings:
    """A model that is not here is pulled, once its header shows that it can be served.

    `check` may refuse the settings then too.
    """
    launch = replace(launch, recipe=launch.recipe or naming.own_recipe(name))
    found = naming.find(name, observer)
    if not isinstance(found, Path):
        if not pulls:
            raise naming.not_pulled(name)
        if preview := found.address or found.trunk:
            observer.progress("Reading the model's header")
            asked = launch if found.address else replace(launch, draft=0)
            opened: dict[str, Model] = {}
            settings = asked.settings(preview, SILENT, opened=opened)  # its notes will come again
            check(settings)
            if sized and not unmodelled(settings):
                _check_fit(settings, launch, opened, observer)
        with _compiling(launch, observer):
            found = found.pull()
    return launch.settings(str(found), observer)


@contextmanager
def _compiling(launch: Launch, observer: Observer) -> Iterator[None]:
    """Without a build, work on one while the block runs, and then finish it in view.

    The background job is stopped rather than awaited: a build resumes, and then tells its own
    notes, progress and errors.
    """
    if launch.existing_build():
        yield
        return
    observer.note("There is no build for this machine yet; compiling one during the download")
    command = python_command("gguf_graft.cli.main", "build-fork", "--only-server")
    with child([*command, *["--stock"] * launch.stock], env=os.environ, stdout=subprocess.DEVNULL):
        yield
    build_fork(stock=launch.stock, targets=SERVER_ONLY, observer=observer)


def _check_fit(
    settings: ServeSettings, launch: Launch, opened: dict[str, Model], observer: Observer
) -> None:
    report = fit(settings, launch.existing_build(), stock=launch.stock, opened=opened)
    if report.fits or report.gpu_layers is not None:
        return
    cause, hint = report.refusal
    if Footprint(settings, opened).is_known:
        raise InputError(cause, f"{hint} The model was not downloaded; --no-fit skips this check.")
    observer.note(f"By a rough estimate, {cause}. {hint}")
