import pytest

from gguf_graft.errors import InputError
from gguf_graft.storage.documents import decode_text

WESTERN = "Explique la différence entre un élève et un étudiant.\nIt costs £5, or €6.\n"
# As a guess by likelihood alone, the last of these would be Windows-1252.
TEXTS = (WESTERN, "one\ncafé\n", "", "日本語 한국어 Русский\n", "∑∫√≤≥ x²\n", "\u202eabc\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", TEXTS)
def test_unicode_is_never_taken_for_anything_else(text, encoding):
    assert decode_text(text.replace("\n", "\r\n").encode(encoding), "f", "") == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark(encoding):
    assert decode_text(WESTERN.encode(encoding), "f", "") == WESTERN


@pytest.mark.parametrize("text", TEXTS[:2])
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
