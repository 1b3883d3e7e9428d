import shlex
import shutil
import subprocess
import sys

import pytest
import yaml

from gguf_graft import assets

DONOR = assets.SAPLING_DONOR
AWKWARD = ["--alias", 'it\'s "a" $HOME ${PORT} 100%h \\ # ; `id` дом']
# Nothing is started in these tests, so nothing listens on this address.
WIDE = ("--host", "0.0.0.0")


@pytest.fixture
def printed(command, tmp_path):
    """What --print writes, and the words that it stands for, with a server that echoes them."""
    server = tmp_path / "my build" / "llama-server"
    server.parent.mkdir()
    server.write_text(f"#!{sys.executable}\nimport sys\nprint(ascii(sys.argv))\n")
    server.chmod(0o755)
    model = tmp_path / "моя $model.gguf"
    model.symlink_to(DONOR)

    def call(manager):
        arguments = ["serve", model, "--server", server, "--no-fit"]
        words = command(*arguments, "--dry-run", "--json", "--", *AWKWARD).json["command"]
        return command(*arguments, "--print", manager, "--", *AWKWARD).out, words

    return call


def test_a_shell_runs_the_script_with_the_same_words(printed):
    script, words = printed("shell")
    assert subprocess.check_output(["sh"], input=script.encode()).decode().strip() == ascii(words)
    assert "GGML_CUDA_BATCH_INVARIANT=1" in script


def test_llama_swap_gets_the_same_words_and_chooses_the_port(printed):
    text, words = printed("llama-swap")
    entry = yaml.safe_load(text)["models"][AWKWARD[1]]
    assert shlex.split(entry["cmd"].replace("${PORT}", "8899")) == words
    assert entry["env"] == ["GGML_CUDA_BATCH_INVARIANT=1"]


def test_llama_swap_is_told_where_the_server_listens(fork, command):
    text = command(
        "serve", DONOR, "--server", fork.bin_dir, "--print", "llama-swap", "--host", "::1"
    )
    [entry] = yaml.safe_load(text.out)["models"].values()
    assert entry["proxy"] == "http://[::1]:${PORT}"


def test_systemd_gets_its_own_quoting(printed, tmp_path):
    unit, words = printed("systemd")
    assert f'ExecStart="{words[0]}" -m "{tmp_path}/моя $$model.gguf" --host' in unit
    assert r'''--alias "it's \"a\" $$HOME $${PORT} 100%%h \\ # ; `id` дом"''' in unit
    assert "Environment=GGML_CUDA_BATCH_INVARIANT=1" in unit
    if shutil.which("systemd-analyze"):
        path = tmp_path / "graft.service"
        path.write_text(unit)
        done = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
        assert (done.returncode, "graft.service" in done.stderr) == (0, False)


def test_port_and_context_come_from_the_environment_unless_given(command, monkeypatch):
    monkeypatch.setenv("PORT", "9001")
    monkeypatch.setenv("CONTEXT", "2k")
    assert "--port 9001 -ngl 99 -fa on -c 2048 " in command("serve", DONOR, "--dry-run").out
    given = command("serve", DONOR, "--dry-run", "--port", 9002, "--ctx", 512).out
    assert "--port 9002 -ngl 99 -fa on -c 512 " in given
    monkeypatch.setenv("CONTEXT", "long")
    assert command("serve", DONOR, "--dry-run").refused("CONTEXT")


def test_beyond_loopback_needs_a_key_or_the_opt_out(command, tmp_path, monkeypatch):
    def dry(*options):
        return command("serve", DONOR, "--dry-run", *options)

    monkeypatch.setenv("LLAMA_API_KEY", ",")
    for options in (WIDE, ["--", *WIDE], ["--host", "127.0.0.1,0.0.0.0"], ["--host", ""]):
        assert dry(*options).refused("no API key")
    assert dry(*WIDE, "--no-api-key").code == 0

    keys = tmp_path / "keys"
    for text in (b"# none yet\n", b"open sesame\n", "sésame".encode()):
        keys.write_bytes(text)
        assert dry(*WIDE, "--api-key-file", keys).refused("does not hold API keys")
    keys.write_text("sesame\n")
    assert f"--api-key-file {keys}" in dry(*WIDE, "--api-key-file", keys).out


def test_a_key_file_that_the_server_would_misread_is_not_printed(
    fork, command, tmp_path, monkeypatch
):
    keys = tmp_path / "keys"
    run = ["serve", DONOR, "--server", fork.bin_dir, *WIDE]
    for text in (b"sesame\r\n", b"\xef\xbb\xbfsesame\n", b"sesame \n"):
        keys.write_bytes(text)
        assert command(*run, "--api-key-file", keys, "--print", "shell").refused("would misread")
    dry = command(*run, "--api-key-file", keys, "--dry-run")
    assert (dry.code, "would misread" in dry.err, "sesame" in dry.out + dry.err) == (0, True, False)
    keys.write_bytes(b"sesame\n")
    monkeypatch.setenv("LLAMA_ARG_API_KEY_FILE", str(keys))
    assert command(*run, "--print", "shell").refused("without a key")


def test_a_key_is_never_printed_or_put_on_a_command_line(fork, command, monkeypatch):
    for words in (["--api-key", "sesame"], ["--api_key", "sesame"], ["--api-key=sesame"]):
        result = command("serve", DONOR, "--dry-run", "--", *words)
        assert result.refused("list processes")
        assert "sesame" not in result.err
    monkeypatch.setenv("LLAMA_API_KEY", "sesame")
    result = command("serve", DONOR, "--dry-run", "--json", *WIDE)
    assert (result.code, "sesame" in result.out) == (0, False)
    unit = command("serve", DONOR, "--server", fork.bin_dir, "--print", "systemd", *WIDE)
    assert unit.refused("without a key")


def test_what_cannot_be_printed(fork, command, home):
    assert command("serve", DONOR, "--print", "systemd").refused("no build")
    arguments = ["serve", DONOR, "--server", fork.bin_dir, "--print"]
    assert command(*arguments, "upstart").refused("--print")
    assert command(*arguments, "systemd", "--port", 0).refused("stays the same")
    assert command(*arguments, "systemd", "--", "-a", "a\nUser=b").refused("cannot be written")
