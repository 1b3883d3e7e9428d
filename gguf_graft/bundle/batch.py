"""serve.cmd, which does on Windows what serve.sh does."""

import re
from collections.abc import Sequence
from dataclasses import replace

from gguf_graft.bundle.launcher import script_options
from gguf_graft.bundle.quants import Quant
from gguf_graft.engine.builds import mode_variables
from gguf_graft.errors import InputError
from gguf_graft.serving.settings import DEFAULT_PORT, LOOPBACK, ServeSettings

_VARIABLES = {"-m": '"%~dp0%model%"', "--port": '"%PORT%"', "-c": '"%CONTEXT%"'}

_SCRIPT = """\
@echo off
rem Serves the model in this folder, with OpenAI's API at http://{host}:{port}/v1.
rem The variables QUANT, PORT, CONTEXT (as 8192 or 64k) and DRAFTING (on or off) change how.
rem Further flags go to llama-server.
rem To let other machines in, set LLAMA_API_KEY and add --host 0.0.0.0.
setlocal DisableDelayedExpansion
set "model="
{choice}
if not defined model (echo serve.cmd: QUANT names no model that is in this folder>&2& exit /b 2)
if not defined PORT set "PORT={port}"
if not defined CONTEXT set "CONTEXT={context}"
if /i "%CONTEXT:~-1%"=="k" set /a "CONTEXT=%CONTEXT:~0,-1%*1024"
if not defined DRAFTING set "DRAFTING=%usual%"
{mode}\
if "%DRAFTING%"=="on" goto on
if "%DRAFTING%"=="off" goto off
echo serve.cmd: DRAFTING must be on or off>&2
exit /b 2
:on
"%~dp0bin\\llama-server.exe" {drafting} %*
exit /b %ERRORLEVEL%
:off
"%~dp0bin\\llama-server.exe" {plain} %*
exit /b %ERRORLEVEL%
"""
# Without QUANT, the first that was downloaded.
_QUANT = """\
set "wanted={name}"
if defined QUANT set "wanted=%QUANT%"
if not defined model if "%wanted%"=="{name}" if exist "%~dp0{model}" set "usual={usual}"
if not defined model if "%wanted%"=="{name}" if exist "%~dp0{model}" set "model={model}"\
"""


def batch_launcher(settings: ServeSettings, quants: Sequence[Quant]) -> bytes:
    own = replace(settings, server_args=())
    more = [_quoted(word) for word in settings.server_args]
    choice = (
        _QUANT.format(
            name=_text(quant.name),
            model=_text(quant.model.name),
            usual="off" if quant.is_slower else "on",
        )
        for quant in quants
    )
    mode = mode_variables(invariant=settings.invariant)
    script = _SCRIPT.format(
        choice="\n".join(choice),
        host=LOOPBACK,
        port=DEFAULT_PORT,
        context=settings.serving.ctx,
        mode="".join(f'set "{name}={value}"\n' for name, value in mode.items()),
        drafting=" ".join([*_options(own), *more]),
        plain=" ".join([*_options(own.plain()), *more]),
    )
    return script.replace("\n", "\r\n").encode()


def _text(word: str) -> str:
    """For between quotes. A batch file is read in the code page of the machine that runs it."""
    if not re.fullmatch(r"[ -!#-~]*(?<!\\)", word):
        hint = "It takes only ASCII, with no double quote and no backslash at the end."
        raise InputError(f"{word!r} cannot be written into serve.cmd", hint)
    return word.replace("%", "%%")


def _quoted(word: str, folder: str = "") -> str:
    return f'"{folder}{_text(word)}"'


def _options(settings: ServeSettings) -> list[str]:
    return script_options(settings, _VARIABLES, _quoted, lambda name: _quoted(name, "%~dp0"))
