"""serve.sh, which starts a bundle's server with nothing but a POSIX shell."""

import os
import platform
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from gguf_graft.bundle.quants import Quant
from gguf_graft.engine.builds import mode_variables
from gguf_graft.errors import InputError
from gguf_graft.serving.arguments import Arguments
from gguf_graft.serving.settings import DEFAULT_PORT, LOOPBACK, ServeSettings

_FILE_OPTIONS = ("-md", "--mmproj")
_VARIABLES = {"-m": '"$here/$model"', "--port": '"$port"', "-c": '"$context"'}
_RESERVED = ("--port", "--host", "--ctx-size", "--rpc")

_SCRIPT = """\
#!/bin/sh
# Serves the model in this folder, with OpenAI's API at http://{host}:{port}/v1.
#
#   {example}PORT=8080 CONTEXT=32k DRAFTING=off sh serve.sh [more llama-server flags]
#
# To let other machines in, set LLAMA_API_KEY and add --host 0.0.0.0.
set -eu
fail() {{ printf 'serve.sh: %s\\n' "$1" >&2; exit 2; }}
here=$(dirname -- "$(readlink -f -- "$0")")

{choice}
port=${{PORT:-{port}}}
case $port in *[!0-9]*) fail "PORT must be a number" ;; esac
context=${{CONTEXT:-{context}}}
case ${{context%[kK]}} in '' | 0* | *[!0-9]*) fail "CONTEXT must be like 8192 or 64k" ;; esac
case $context in *[kK]) context=$((${{context%?}} * 1024)) ;; esac
case ${{DRAFTING:-$drafting}} in
on) {drafting} ;;
off) ;;
*) fail "DRAFTING must be on or off" ;;
esac

[ -f "$here/$model" ] || fail "$model is not in this folder"
[ "$(uname -sm)" = "Linux {machine}" ] || fail "this server runs only on Linux {machine}"
{processor}\
# A download may have lost the permission to run.
[ -x "$here/bin/llama-server" ] || chmod +x "$here/bin/llama-server"
export LD_LIBRARY_PATH="$here/bin${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
{mode}\
exec "$here/bin/llama-server" \\
    {options} \\
    "$@"
"""
_CHOICE = """\
choose() {{
    case $1 in
    {cases}
    (*) fail {refusal} ;;
    esac
}}
# Without QUANT, the first that was downloaded.
for quant in {names}; do
    choose "${{QUANT:-$quant}}"
    [ ! -f "$here/$model" ] || break
done
"""
_AVX2 = """\
[ ! -r /proc/cpuinfo ] || grep -qw avx2 /proc/cpuinfo || fail "this server needs AVX2"
"""


def check_movable(settings: ServeSettings) -> None:
    """Refuse further arguments that would not hold on another machine."""
    if settings.has_own_drafter or settings.simulated:
        hint = "Use --draft, --draft-model or --lookup."
        raise InputError("a bundle cannot set up drafting by further arguments", hint)
    for option in settings.own.options:
        if option.name in _RESERVED:
            hint = "Use --ctx for the context. The rest is given to serve.sh when it runs."
            raise InputError(f"{option.words[0]} cannot be built into serve.sh", hint)
    for word in settings.server_args:
        if os.path.isfile(word):  # noqa: PTH113 - a template may be too long for Path.is_file
            hint = "Leave it out. `graft edit` can put a chat template into the model."
            raise InputError(f"{word} is a file that the bundle would not have", hint)


def launcher(settings: ServeSettings, quants: Sequence[Quant]) -> bytes:
    own = replace(settings, server_args=())
    plain = _options(own.plain())
    drafting = [option for option in _options(own) if option not in plain]
    more = [shlex.join(settings.server_args)] if settings.server_args else []
    mode = mode_variables(invariant=settings.invariant)
    return _SCRIPT.format(
        example=f"QUANT={shlex.quote(quants[0].name)} " * (len(quants) > 1),
        choice=_choice(quants),
        host=LOOPBACK,
        port=DEFAULT_PORT,
        context=settings.serving.ctx,
        machine=platform.machine(),
        processor=_AVX2 * (platform.machine() == "x86_64"),
        drafting=f'set -- {" ".join(drafting)} "$@"' if drafting else ":",
        mode="".join(f"export {name}={value}\n" for name, value in mode.items()),
        options=" \\\n    ".join([*plain, *more]),
    ).encode()


def _choice(quants: Sequence[Quant]) -> str:
    """Lines that set `model`, and whether it drafts unless DRAFTING says."""
    settings = {
        shlex.quote(quant.name): f"model={shlex.quote(quant.model.name)} "
        f"drafting={'off' if quant.is_slower else 'on'}"
        for quant in quants
    }
    if len(quants) == 1:
        return "".join(settings.values()) + "\n"
    return _CHOICE.format(
        cases="\n    ".join(f"({name}) {line} ;;" for name, line in settings.items()),
        refusal=shlex.quote(f"QUANT must be one of {', '.join(quant.name for quant in quants)}"),
        names=" ".join(settings),
    )


def script_options(
    settings: ServeSettings,
    variables: Mapping[str, str],
    quoted: Callable[[str], str],
    beside: Callable[[str], str],
) -> list[str]:
    """Each option with its value, as a script must say it. `beside` names a file in its folder."""
    options = []
    for option in Arguments.parse(settings.arguments()).options:
        name, *values = option.words
        if name in _FILE_OPTIONS:
            words = [beside(Path(values[0]).name)]
        else:
            words = [variables.get(name) or quoted(value) for value in values]
        options.append(" ".join([name, *words]))
    return options


def _options(settings: ServeSettings) -> list[str]:
    return script_options(
        settings, _VARIABLES, shlex.quote, lambda name: f'"$here"/{shlex.quote(name)}'
    )
