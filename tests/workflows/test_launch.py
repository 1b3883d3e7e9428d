import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

import openai
import psutil
import pytest
import requests

from gguf_graft import assets
from gguf_graft.errors import ServerError
from gguf_graft.measure.drafting import sample_drafts
from gguf_graft.serving.settings import serve_settings
from gguf_graft.workflows.launch import serve
from tools.server_log import LOADED, read_log

DONOR, TRUNK = assets.SAPLING_DONOR, assets.SAPLING_TRUNK
INVARIANT = "GGML_CUDA_BATCH_INVARIANT"


@contextmanager
def graft_serve(*arguments, **variables):
    """`graft serve` in its own process: that process, what it printed, and its llama-server."""
    command = [sys.executable, "-m", "gguf_graft", "serve", "--port", "0", "--json", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

    def heed_interrupts() -> None:  # a shell ignores them for jobs in the background
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    env = {**os.environ, **variables}
    with subprocess.Popen(command, env=env, preexec_fn=heed_interrupts, **pipes) as process:
        try:
            lines = takewhile(lambda line: line != "}\n", process.stdout)
            state = json.loads("".join(lines) + "}")
            yield process, state, psutil.Process(state["pid"])
        finally:
            process.kill()


def ends(process: psutil.Process) -> bool:
    """An orphan may stay a zombie, where nothing reaps them."""
    for _ in range(300):
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
            process.wait(0.1)
        except psutil.NoSuchProcess:
            return True
        except psutil.TimeoutExpired:
            continue
    return False


@pytest.mark.parametrize(("stop", "code"), [("SIGINT", 130), ("SIGTERM", 130), ("SIGKILL", -9)])
def test_it_drafts_on_loopback_and_the_server_never_outlives_it(fork, stop, code):
    with graft_serve(DONOR, "--server", fork.bin_dir) as (process, state, server):
        question = {"messages": [{"role": "user", "content": "Explain mean."}], "temperature": 0}
        url = f"{state['base_url']}/chat/completions"
        reply = requests.post(
            url, json={**question, "max_tokens": 24, "speculative.n_head": 1}
        ).json()
        assert reply["choices"][0]["message"]["content"].strip()
        assert reply["timings"]["draft_n_accepted"] > 0
        assert state["drafts"]["accepted"] > 0
        assert url.startswith("http://127.0.0.1:")
        assert server.environ()[INVARIANT] == "1"

        process.send_signal(getattr(signal, stop))
        assert process.wait() == code
        assert ends(server)


def test_options_reach_the_server_and_its_death_is_reported(fork):
    options = ["--draft", "0", "--ctx", "512", "--no-invariant"]
    variables = {INVARIANT: "1", "LLAMA_API_KEY": "secret"}
    with graft_serve(DONOR, "--server", fork.server, *options, **variables) as running:
        process, state, server = running
        url = state["base_url"].replace("/v1", "/slots")
        assert requests.get(url).status_code == 401
        [slot] = requests.get(url, headers={"Authorization": "Bearer secret"}).json()
        assert (slot["n_ctx"], slot["speculative"], state["drafts"]) == (512, False, None)
        assert INVARIANT not in server.environ()
        assert "secret" not in f"{server.cmdline()} {state} {Path(state['log']).read_text()}"

        server.kill()
        assert process.wait() == 2
        assert "llama-server was killed" in process.stderr.read()


def test_the_official_client(fork, tmp_path):
    (tmp_path / "keys").write_text("# ours\nsesame\n")
    options = ["--server", fork.bin_dir, "--api-key-file", tmp_path / "keys", "--draft", "1"]
    with graft_serve(DONOR, *options, CONTEXT="512") as (_, state, _):
        direct = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=state["base_url"], api_key="sesame", http_client=direct)
        [model] = client.models.list().data
        talk = [{"role": "user", "content": "Explain mean."}]
        request = {"model": model.id, "messages": talk, "temperature": 0, "max_tokens": 24}
        whole = client.chat.completions.create(**request)
        chunks = client.chat.completions.create(**request, stream=True)
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert streamed == whole.choices[0].message.content != ""
        assert whole.timings["draft_n_accepted"] > 0
        assert state["settings"]["ctx"] == 512
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="other").chat.completions.create(**request)


def test_a_server_that_does_not_draft_is_stopped(fork, command, tmp_path):
    wrapper = tmp_path / "llama-server"
    wrapper.write_text(
        f"#!{sys.executable}\nimport os, sys\n"
        f"os.execv({str(fork.server)!r}, [a.replace('draft-mtp', 'none') for a in sys.argv])\n"
    )
    wrapper.chmod(0o755)
    result = command("serve", DONOR, "--port", 0, "--server", wrapper)
    assert (result.code, result.out) == (1, "")
    assert "not drafting" in result.err
    assert not [child for child in psutil.Process().children() if "llama" in child.name()]


def test_a_death_in_mid_request_is_explained_and_the_log_kept(fork):
    settings = serve_settings(DONOR)
    with (
        pytest.raises(ServerError, match="was killed") as caught,
        serve(settings, fork, port=0) as (server, _),
    ):
        read_log(server, LOADED)
        server.process.kill()
        sample_drafts(server.client)
    assert str(server.log) in caught.value.hint
    assert LOADED in server.log.read_text()
    server.log.unlink()


def test_a_port_in_use_is_refused(fork, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for options in (["--port", port], ["--", "--port", port]):
            assert command("serve", DONOR, "--server", fork.server, *options).refused("in use")


def test_an_argument_that_the_server_refuses(fork, command):
    result = command("serve", DONOR, "--server", fork.server, "--port", 0, "--", "--no-such")
    assert result.refused("invalid argument: --no-such")


def test_a_dry_run_prints_a_shell_command_and_builds_nothing(command, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAFT_HOME", str(tmp_path / "home"))
    model = tmp_path / "моя $model.gguf"
    model.symlink_to(DONOR)
    words = shlex.split(command("serve", model, "--dry-run", "--", "--alias", "a b").out)
    assert words[:4] == [f"{INVARIANT}=1", "llama-server", "-m", str(model)]
    assert words[-2:] == ["--alias", "a b"]
    assert (
        command("serve", model, "--dry-run", "--no-invariant", "--json").json["environment"] == {}
    )
    assert not (tmp_path / "home").exists()


def test_with_no_build_it_builds_one(fork, command, monkeypatch):
    monkeypatch.setattr("gguf_graft.host.machine.card_architectures", tuple)
    monkeypatch.setattr("gguf_graft.engine.fork.cached_builds", list)
    monkeypatch.setattr("gguf_graft.serving.server.Server.wait", lambda _: None)
    result = command("serve", TRUNK, "--port", 0)
    assert "no build for this machine yet" in result.err
    assert fork.label in result.out
    assert "adaptive, up to lookup 31" in result.out and "has no head" in result.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["serve", "absent.gguf"], "cannot read"),
        (["serve", TRUNK, "--draft", 1], "no head"),
        (["serve", DONOR, "--draft", -1], "cannot draft"),
        (["serve", DONOR, "--ctx", 0], "holds nothing"),
        (["serve", DONOR, "--port", 70000], "not a port"),
        (["serve", DONOR, "--cache-type", "q3"], "not a cache type"),
        (["serve", DONOR, "--recipe", "oak"], "cannot read oak"),
        (["serve", DONOR, "--server", "nowhere"], "no llama-server"),
        (["serve", DONOR, "--server", DONOR], "not executable"),
        (["serve", DONOR, "--server", ".", "--stock"], "exclude each other"),
        (["serve", DONOR, TRUNK], "unexpected argument"),
        (["probe", DONOR, "--runs", 0], "nothing to measure"),
        (["identity", TRUNK], "no head"),
        (["identity", DONOR, "--draft", "7-1"], "cannot be '7-1'"),
        (["identity", DONOR, "--draft", "0-3"], "plain run"),
        (["identity", DONOR, "--prompts", 0], "prompts"),
        (["identity", DONOR, "--prompts", 121], "prompts"),
        (["identity", DONOR, "--save", "run.json"], "only to a URL"),
        (["numerics", DONOR, "--depth", "deep"], "cannot be 'deep'"),
        (["numerics", DONOR, "--tokens", 3], "--tokens"),
    ],
)
def test_bad_input_is_refused_before_anything_is_built(
    command, tmp_path, monkeypatch, arguments, cause
):
    monkeypatch.setattr("gguf_graft.engine.fork.build_fork", lambda **_: pytest.fail("built"))
    monkeypatch.setenv("GRAFT_HOME", str(tmp_path))
    assert command(*arguments).refused(cause)


def test_a_server_stopped_by_another_program_is_an_error(fork):
    with graft_serve(DONOR, "--server", fork.bin_dir, "--ctx", "512") as (process, _, server):
        server.terminate()
        assert process.wait() == 2
        assert "told to stop by another program" in process.stderr.read()
