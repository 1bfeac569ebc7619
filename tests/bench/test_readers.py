"""A file as people save it gives what a clean one gives, and a broken one gives its line and the cause."""

import gzip
import json
import re

import pytest

from baton.core.errors import BatonError
from baton_bench.workload import Item, WorkloadConfig, load_workload

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2024-03-14 13:05:01.2500000,410,37\n2024-03-14 13:05:03.5000000,1520,1000\n"
MOONCAKE = (
    '{"timestamp": 500, "input_length": 1100, "output_length": 20, "hash_ids": [0, 1, 2]}\n'
    '{"timestamp": 2000, "input_length": 600, "output_length": 7, "hash_ids": [0, 3]}\n'
)
TURNS = [
    {"from": "system", "value": "Be brief"},
    {"from": "human", "value": "Un café?"},
    {"from": "gpt", "value": "Oui"},
]
SHAREGPT = json.dumps([{"conversations": TURNS[2:]}, {"conversations": TURNS}], indent=2, ensure_ascii=False)
CLEAN = {
    "a.csv": (AZURE, (Item(0, 410, 37), Item(2.25, 1520, 1000))),
    "m.jsonl": (MOONCAKE, (Item(0, 1100, 20, prefix_ids=(0, 1, 2)), Item(1.5, 600, 7, prefix_ids=(0, 3)))),
    "s.json": (SHAREGPT, (Item(0, 8, 3, "Un café?"),)),
    "p.txt": ("Un café?\n[1] a, b; c\n", (Item(0, 8, 64, "Un café?"), Item(0, 11, 64, "[1] a, b; c"))),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_workload(WorkloadConfig(dataset_path=str(tmp_path / name), **settings), len).items

    return read


SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16, big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "joined": lambda text: "\ufeff\n\ufeff" + text + "\x1a",
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank rows": lambda text: "\n" + text.replace("\n", " \n\n"),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
    "fenced": lambda text: f"```text\n{text}\n```\n",
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_every_format_reads_the_same_however_it_is_saved_or_named(read, name, how):
    text, items = CLEAN[name]
    assert read(name, SAVED[how](text)) == read("export", SAVED[how](text)) == items


@pytest.mark.parametrize(
    "content",
    [
        AZURE.replace(",", ";").replace(".", ","),
        "sep=;\n" + AZURE.replace(",", ";").replace("1520", "1.520").replace("1000", "1.000"),
        AZURE.replace(",", "\t"),
        AZURE.replace("1520", '"1,520"').replace("410", "410.0"),
        AZURE.replace(HEADER, "Timestamp (UTC), context_tokens, Generated Tokens\n"),
        ("Données de mars, région 2\n,,\n" + AZURE + ",,\n").encode("cp1252"),
        HEADER + "".join(reversed(AZURE.splitlines(keepends=True))),
        AZURE.replace("2024-03-14", "14/03/2024"),
        AZURE.replace("2024-03-14", "3/4/24"),
        AZURE.replace("2024-03-14", "14 Mar 2024"),
        HEADER + "3/14/2024 12:59:59.25 PM,410,37\n3/14/2024 1:00:01.5 PM,1520,1000\n",
        HEADER + "01.02.2024 23:59:59.25,410,37\n02.02.2024 00:00:01.5,1520,1000\n",
        HEADER + "2024-03-14T13:05:01.25Z,410,37\n2024-03-14T15:05:03.5+02:00,1520,1000\n",
        HEADER + "1710421501250,410,37\n1710421503500,1520,1000\n",
        "output_len,id,time (s),input_len\n37,a,10,410\n1000,b,12.25,1520\n",
        "Date,Time,ContextTokens,GeneratedTokens\n2024-03-14,23:59:59.25,410,37\n2024-03-15,0:00:01.5,1520,1000\n",
    ],
)
def test_a_table_reads_the_same_however_it_is_spelled(read, content):
    assert read("a.csv", content) == CLEAN["a.csv"][1]


@pytest.mark.parametrize(
    "content",
    [
        "Trace of Monday\n" + MOONCAKE,
        MOONCAKE.upper(),
        json.dumps([json.loads(line) for line in MOONCAKE.splitlines()], indent=1),
        'timestamp_ms,input_length,output_length,hash_ids\n0,1100,20,"[0, 1, 2]"\n1500,600,7,"[0, 3]"\n',
    ],
)
def test_a_trace_reads_the_same_in_other_shapes(read, content):
    name = "m.csv" if content.startswith("timestamp") else "m.jsonl"
    assert read(name, content) == CLEAN["m.jsonl"][1]


@pytest.mark.parametrize("text", ["£5", "1,2 €", "→←↑↓ §§§", "# coding: latin-1 é", "💩"])
def test_no_other_encoding_is_guessed_for_utf_8(read, text):
    assert read("p.txt", text + "\n")[0].text == read("p.jsonl", json.dumps({"prompt": text}))[0].text == text


def test_conversations_with_no_question_are_counted_aloud(tmp_path):
    blank = [[{"from": "human", "value": value}, TURNS[2]] for value in ("", " \n", None)]
    lines = [json.dumps({"conversations": turns}) for turns in (TURNS, *blank, [])]
    config = WorkloadConfig(dataset_path=str(path := tmp_path / "s.jsonl"))
    path.write_text("\n".join(lines))
    workload = load_workload(config, len)
    assert workload.items == CLEAN["s.json"][1]
    assert "4 of the file's 5 conversations, the first at line 2" in workload.notes[0]
    path.write_text("\n".join(lines[1:]))
    with pytest.raises(BatonError, match="no conversation has a question"):
        load_workload(config, len)


def test_prompts_come_in_json_and_csv_too(read):
    chat = {"messages": [{"role": "user", "content": [{"type": "text", "text": "a,\nb"}]}], "max_tokens": 5}
    assert read("p.jsonl", json.dumps(chat)) == (Item(0, 4, 5, "a,\nb"),)
    assert read("p.csv", 'Prompt,output_tokens\n"a,\nb",5\n') == (Item(0, 4, 5, "a,\nb"),)
    assert read("p.txt", '{"a": 1} means?', dataset_name="prompts")[0].text == '{"a": 1} means?'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            AZURE.replace("1520", "n/a"),
            "line 3: the prompt's length must be a whole number of tokens, not 'n/a'",
        ),
        ("a.csv", "Title\n\n" + AZURE.replace("37", "3.5"), "line 4: the answer's length must be a whole number"),
        ("a.csv", AZURE.replace("410", "-4"), "line 2: the prompt's length must be"),
        ("a.csv", AZURE.replace("1520", "1,520"), "line 3: it has 4 cells, and the header has 3"),
        ("a.csv", AZURE.replace("410", '"410'), "line 2: its quotes do not pair up"),
        ("a.csv", AZURE + "Total,1930,1037\n", "line 4: the timestamp 'Total' is not a date"),
        ("a.txt", AZURE.removeprefix(HEADER), "line 1: no header names the columns"),
        (
            "a.csv",
            HEADER + "01/02/2024 23:59:59,4,4\n02/02/2024 0:00:01,4,4\n",
            "line 2: 01/02/2024 may have the day or",
        ),
        ("a.csv", HEADER + "13/02/2024 1:00:00,4,4\n02/14/2024 1:00:00,4,4\n", "line 3: 02/14/2024 and the earlier"),
        ("a.csv", HEADER + "05:01.3,4,4\n", "line 2: the timestamp '05:01.3' has lost its date"),
        ("a.csv", HEADER + "45365.54,4,4\n", "line 2: the timestamp 45365.54 has no unit"),
        ("a.csv", HEADER + "23:59:59,4,4\n00:00:01,4,4\n", "line 3: the time goes back"),
        ("a.csv", AZURE.replace("5000000,1", "5Z,1"), "line 3: some timestamps have a time zone"),
        ("a.csv", "ContextTokens;GeneratedTokens\n1.000;4\n2.000;4\n", "line 2: '1.000' may have decimals or"),
        ("a.csv", HEADER, "holds no requests"),
        ("a.csv.gz", gzip.compress(AZURE.encode(), mtime=0)[:-9], "cannot read"),
        ("a.xlsx", b"PK\x03\x04\x14\x00\x06\x00", "line 1: this is not text"),
        ("m.jsonl", MOONCAKE[:-20], "line 2: this is not JSON"),
        ("m.jsonl", MOONCAKE[5:], "line 1: this is not JSON"),
        ("m.jsonl", MOONCAKE.replace("500,", "NaN,"), "line 1: the timestamp 'nan' is not a number"),
        ("m.jsonl", MOONCAKE.replace('"timestamp": 2000,', ""), "line 2: it has no timestamp"),
        ("m.jsonl", MOONCAKE.replace("600", "32"), "line 2: 2 hash_ids do not fit 32 tokens in blocks of 512"),
        ("m.jsonl", MOONCAKE.replace("600,", '600, "input_len": 9,'), "line 2: 'input_length' and 'input_len' mean"),
        ("s.json", SHAREGPT[:-1], "the file ends before its array does"),
        ("s.json", SHAREGPT.replace("human", "Ann"), "line 10: a turn is from 'ann'"),
        ("p.txt", "Hello\nUn café?".encode("cp1252"), "line 2: the prompt is not UTF-8"),
    ],
)
def test_a_broken_or_ambiguous_file_is_refused_with_its_line_and_cause(read, name, content, message):
    with pytest.raises(BatonError, match=re.escape(message)):
        read(name, content)
