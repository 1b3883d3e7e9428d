from tools import reference


def test_the_page_is_the_commands_own_help():
    written = reference.PAGE.read_text("utf-8")
    assert written == reference.page(), "run `python -m tools.reference`"
    assert "| `--minutes N` | The most that the whole run takes" in written
