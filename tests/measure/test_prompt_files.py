import json

import pytest

from gguf_graft.errors import InputError
from gguf_graft.measure.prompt_files import read_prompts

PROMPTS = ["Explain café, briefly.", "Say; this"]
LINES = "\n".join(json.dumps({"Prompt": prompt}) for prompt in PROMPTS)
CHATS = [
    {"messages": [{"role": "system", "content": "No."}, {"role": "user", "content": PROMPTS[0]}]},
    {"turns": [PROMPTS[1], "And then?"]},
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "\r\nExplain café, briefly.  \r\n\r\nSay; this"),
        ("p.txt", LINES),
        ("p.jsonl", LINES.replace("\n", "\r\n\r\n")),
        ("p.json", json.dumps(PROMPTS, indent=2)),
        ("p.json", json.dumps(CHATS)),
        ("p.json", json.dumps({"prompts": PROMPTS})),
        ("p.txt", json.dumps({"data": [{"text": prompt} for prompt in PROMPTS]}, indent=2)),
        ("p.csv", "prompt\nExplain café, briefly.\nSay; this\n"),
        ("p.csv", 'prompt\n"Explain café, briefly."\nSay; this\n'),
        ("p.csv", 'id,prompt\n1,"Explain café, briefly."\n,\n2,Say; this\n'),
        ("p.CSV", 'sep=;\r\nMy list;\r\nID; PROMPT\r\n1;Explain café, briefly.\r\n2;"Say; this"'),
        ("p.tsv", "Question\tnote\nExplain café, briefly.\nSay; this\tx\n"),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_prompts(tmp_path / name) == PROMPTS


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("p.txt", "Сколько будет два?\n".encode("cp1251"), "neither Unicode nor Windows-1252"),
        ("p.txt", b" \n\n", "has no rows"),
        ("p.jsonl", b'{"prompt": "a"}\n\n{"prompt": \n', "line 3: not JSON"),
        ("p.jsonl", b'{"prompt": "a"}\n{"other": "b"}', "line 2: there is no prompt"),
        ("p.jsonl", b'{"prompt": "a", "Prompt": "b"}', "line 1: there are two values"),
        ("p.jsonl", b'{"prompt": "a", "prompt": "b"}', "line 1: there are two values"),
        ("p.json", b'{"train": ["a"], "test": ["b"]}', "more than one list .*: train, test"),
        ("p.json", b'{"data": ["a", 1]}', "item 2 of data: expected an object"),
        ("p.txt", b"GGUF\3\0\0\0\0\0\0\0\0", "is not text"),
        ("p.json", b"[\n1]", "line 2: expected an object"),
        ("p.csv", b"a,b\n1,2\n", "no column called prompt"),
        ("p.csv", b'id,prompt\n1,"a\nb"\n2,c,d\n', "line 4: 3 cells under 2 headings"),
        ("p.csv", b'prompt\nfine\n"never closed\nnext\n', "line 3: a quoted cell does not end"),
        ("p.csv", b"prompt\n", "has no rows"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=cause):
        read_prompts(tmp_path / name)


@pytest.mark.parametrize(
    ("row", "prompt", "unused"),
    [
        ({"instruction": "Sort.", "input": "b a", "Output": "a b"}, "Sort.\n\nb a", "Output"),
        ({"messages": CHATS[0]["messages"][1:], "tags": ["x"]}, PROMPTS[0], "tags"),
        (CHATS[0], PROMPTS[0], "messages .but for the user's first."),
    ],
)
def test_a_row_is_sent_whole_or_the_rest_is_named(tmp_path, row, prompt, unused):
    (tmp_path / "p.json").write_text(json.dumps(row))
    with pytest.warns(UserWarning, match=f"not used: {unused}$"):
        assert read_prompts(tmp_path / "p.json") == [prompt]
