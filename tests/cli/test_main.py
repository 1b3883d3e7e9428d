import json
import os
import shutil
import subprocess
import sys

import pytest
import typer

from gguf_graft import __version__, assets
from gguf_graft.cli.main import build_app
from tests import builders
from tests.builders import DONOR, TRUNK

COMMANDS = list(typer.main.get_command(build_app()).commands)
GRAFT = [sys.executable, "-m", "gguf_graft"]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_an_example_and_json(command, name):
    text = command(name, "--help").out
    assert "Example" in text
    assert "json" in text
    outcome = command(name, "--json", "--no-such-option")
    assert outcome.refused("--no-such-option")
    assert outcome.json["error"]["kind"] == "UsageError"


def test_version_and_bare_help(command):
    assert command("--version").out == f"graft {__version__}\n"
    assert all(name in command().out for name in COMMANDS)


def test_an_error_under_json_is_one_object(tmp_path, command):
    outcome = command("inspect", tmp_path / "absent.gguf", "--json")
    assert outcome.code == 2
    assert set(outcome.json["error"]) == {"kind", "message", "hint"}
    assert outcome.json["error"]["kind"] == "InputError"


def test_json_fields_stay_as_released(tmp_path, command):
    head, merged, out = (tmp_path / name for name in "abc")
    released = {
        (
            "extract",
            DONOR,
            head,
        ): "output size architecture donor head_blocks tensor_count requantized",
        (
            "merge",
            TRUNK,
            head,
            merged,
        ): "output written compatible architecture donor plan trunk_sha256",
        ("strip", merged, "--verify"): "files head_blocks head_tensor_count verified compared_with",
        ("inspect", merged): "files size gguf_version byte_order alignment kind architecture name "
        "trunk_blocks tensor_count parameters types head rotation provenance metadata tensors",
        ("diff", TRUNK, TRUNK): "different keys tensors equal_tensors unread_tensors movement",
        ("edit", TRUNK, out): "output size keys",
        ("repack", TRUNK, out, "--to", "Q2_0", "--force"): "output size input_size type converted",
    }
    for arguments, fields in released.items():
        assert {*fields.split(), "findings"} <= set(command(*arguments, "--json").json)


def test_inspect_imports_nothing_heavy():
    script = (
        "import sys; from gguf_graft.cli.main import run; run(sys.argv[1:]); "
        "heavy = {'numpy', 'gguf', 'requests', 'huggingface_hub', 'rich'}; "
        "print(*heavy & set(sys.modules), file=sys.stderr)"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, "inspect", DONOR], capture_output=True, check=True
    )
    assert result.stderr.strip() == b""


def test_a_cyrillic_folder_and_a_cp1252_terminal(tmp_path):
    folder = tmp_path / "мои модели"
    folder.mkdir()
    donor = shutil.copyfile(DONOR, folder / "донор.gguf")

    def graft(*arguments) -> str:
        env = {**os.environ, "PYTHONIOENCODING": "cp1252"}
        return subprocess.check_output([*GRAFT, *arguments], env=env).decode("cp1252")

    assert "Wrote" in graft("merge", TRUNK, donor, folder / "out.gguf")
    report = json.loads(graft("inspect", folder / "out.gguf", "--json"))
    assert report["provenance"]["graft.donor.name"] == "донор.gguf"
    assert "merge" in graft("--help")


@pytest.mark.skipif(os.name != "posix", reason="needs EPIPE")
def test_a_closed_pipe_is_quiet_and_is_not_a_failed_check(tmp_path):
    path = builders.model().write(tmp_path / "m.gguf")
    reader, writer = os.pipe()
    os.close(reader)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    result = subprocess.run(
        [*GRAFT, "inspect", path], stdout=writer, stderr=subprocess.PIPE, env=env, check=False
    )
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_help_shows_no_type_beside_a_flag(command):
    shown = command("merge", "--help").out
    assert "--force" in shown and "bool" not in shown


def test_a_damaged_header_has_a_documented_kind(command, tmp_path):
    (tmp_path / "bad.gguf").write_bytes(b"GGUF" + b"\xff" * 40)
    done = command("audit", assets.SAPLING_DONOR, "--against", tmp_path / "bad.gguf", "--json")
    assert done.json["error"]["kind"] == "InputError"


def test_help_is_a_command_and_leads_with_the_main_ones(command):
    assert command("help", "recipe", "run").out == command("recipe", "run", "--help").out
    assert command("help").out == command("--help").out
    assert COMMANDS[:4] == ["run", "serve", "merge", "train"]


def test_a_shell_completes_commands_options_and_models(command, home, monkeypatch, capsys):
    monkeypatch.setenv("_GRAFT_COMPLETE", "complete_bash")
    for typed, wanted in {"pu": "pull", "serve --al": "--alias", "run sapl": "sapling"}.items():
        monkeypatch.setenv("COMP_WORDS", f"graft {typed}")
        monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
        with pytest.raises(SystemExit):
            command()
        assert capsys.readouterr().out.split() == [wanted]


def test_serve_takes_llama_servers_usual_options(command, home):
    habits = ["-c", "2k", "-ngl", "0", "-np", "2", "--alias", "my model"]
    line = command("serve", DONOR, *habits, "--dry-run", "--", "-np", "3").out
    assert " -c 2048 " in line and "-ngl 0 -np 2 --alias 'my model' -np 3" in line
    assert command("serve", DONOR, "-ngl", "most").refused("-ngl cannot be")
    refusal = command("serve", DONOR, "-ctk", "q8_0")
    assert refusal.refused("No such option: -ctk") and "after `--`" in refusal.err
