"""`graft build-fork`."""

from pathlib import Path
from typing import Annotated

import typer

from gguf_graft.cli import output
from gguf_graft.cli.watch import watching


def build_fork(
    cuda_arch: Annotated[
        str | None,
        typer.Option(
            metavar="ARCH",
            help="native, a compute capability such as 86 or 86-virtual, or a list such as 86,89. "
            "By default the card is detected.",
        ),
    ] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Build for the CPU alone.")] = False,
    vulkan: Annotated[
        bool, typer.Option("--vulkan", help="Build for AMD's, Intel's and other cards.")
    ] = False,
    stock: Annotated[bool, typer.Option("--stock", help="Skip the patches: the baseline.")] = False,
    jobs: Annotated[
        int | None,
        typer.Option(metavar="N", help="Compilers at once. By default, as cores and memory allow."),
    ] = None,
    source: Annotated[
        str | None,
        typer.Option(metavar="WHERE", help="ARCHIVE, DIR or GIT_URL@REV, in place of the pin."),
    ] = None,
    patches: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Apply this series in place of graft's.")
    ] = None,
    target: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Also build this cmake target. May be repeated."),
    ] = None,
    only_server: Annotated[
        bool, typer.Option("--only-server", help="Skip llama-bench, llama-quantize and the like.")
    ] = False,
    as_json: output.JsonOption = False,
) -> None:
    """Fetch, patch and compile llama.cpp.

    Example: graft build-fork --cuda-arch 86
    """
    from gguf_graft.engine import fork

    with watching() as watcher:
        build = fork.build_fork(
            cuda_arch=cuda_arch,
            cpu=cpu,
            vulkan=vulkan,
            stock=stock,
            source=source,
            patches=patches,
            targets=[*(fork.SERVER_ONLY if only_server else fork.TARGETS), *(target or [])],
            jobs=jobs,
            observer=watcher,
        )
    if as_json:
        folders = {"bin_dir": build.bin_dir, "source_dir": build.source_dir}
        output.print_json({**folders, "server": build.server, "build": build.manifest})
        return
    output.table(
        [("build", build.label), ("programs", build.bin_dir), ("source", build.source_dir)]
    )
    if source or patches:
        output.note(f"To use this build, pass --server {build.bin_dir}")
