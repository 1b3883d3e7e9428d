from pathlib import Path

import pytest

from gguf_graft.errors import InputError
from gguf_graft.storage.checkpoint import read_json
from gguf_graft.storage.checksums import SUMS, Sums, read_sums
from gguf_graft.storage.documents import LARGEST_TEXT, decode_text, encoding_of, read_text
from gguf_graft.storage.folders import Folder

WESTERN = "Explique la différence entre un élève et un étudiant.\nIt costs £5, or €6.\n"
# As a guess by likelihood alone, the last of these would be Windows-1252.
TEXTS = (WESTERN, "one\ncafé\n", "", "日本語 한국어 Русский\n", "∑∫√≤≥ x²\n", "\u202eabc\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", TEXTS)
def test_unicode_is_never_taken_for_anything_else(text, encoding):
    assert decode_text(text.replace("\n", "\r\n").encode(encoding), "f", "") == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark(encoding):
    with pytest.warns(UnicodeWarning, match="read as UTF-16"):
        assert decode_text(WESTERN.encode(encoding), "f", "") == WESTERN


@pytest.mark.parametrize(
    "text", [*TEXTS[:2], "Où est l'été à Noël ?\n", "3\xd74÷2?,6\n½+¼ is what?,0.75 or so\n"]
)
def test_windows_1252_is_read_and_named(text):
    with pytest.warns(UnicodeWarning, match="f is not Unicode"):
        assert decode_text(text.encode("cp1252"), "f", "") == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Сколько будет два?\n", "cp1251"), ("日本の首都はどこですか。\n", "cp932")],
)
def test_other_code_pages_are_refused(text, encoding):
    with pytest.raises(InputError, match="neither Unicode nor Windows-1252"):
        decode_text(text.encode(encoding), "f", "")


def test_the_command_line_says_what_it_assumed(command, tmp_path):
    recipe = tmp_path / "r.toml"
    recipe.write_bytes('format_version = 1\nname = "r"\ndescription = "café"\n'.encode("cp1252"))
    shown = command("recipe", "show", recipe)
    assert "r: café" in shown.out and "read as Windows-1252" in shown.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_encodings_name_reads_the_file(tmp_path, encoding):
    (tmp_path / "f").write_text(WESTERN, encoding)
    assert encoding_of(tmp_path / "f", "") == encoding


@pytest.mark.parametrize(
    ("words", "size", "limit"),
    [
        (["recipe", "show"], (1 << 20) + 1, "1"),
        (["eval", "m.gguf", "--tasks"], LARGEST_TEXT + 1, "256"),
        (["rescore"], 3 << 30, "2,048"),
        (["fidelity", "a.gguf", "b.gguf", "--text"], 3 << 30, "1,024"),
    ],
)
def test_each_reader_has_a_limit(command, tmp_path, words, size, limit):
    with (tmp_path / "f").open("wb") as file:
        file.truncate(size)
    assert command(*words, tmp_path / "f").refused(f"the limit is {limit} MiB")


def test_a_stream_without_an_end_is_refused():
    with pytest.raises(InputError, match="too large"):
        read_text(Path("/dev/zero"), "", 1 << 20)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.filterwarnings("ignore")
def test_a_folders_documents(tmp_path, encoding):
    (tmp_path / "config.json").write_text('{"name": "un café"}', encoding)
    (tmp_path / SUMS).write_text(f"{'a' * 64}  café.gguf\r\n", encoding)
    assert read_json(Folder(tmp_path), "config.json") == {"name": "un café"}
    assert read_sums(Folder(tmp_path)) == Sums({"café.gguf": "a" * 64})
