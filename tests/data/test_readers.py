import csv
import io
import json
from pathlib import Path

import pytest

from finetune.config.schema import SamsumSettings
from finetune.data.formats import SUMMARY_FORMAT, examples_of
from finetune.data.report import SourceReport
from finetune.data.sources import read_source
from finetune.errors import InputError

PAIRS = [('Zoë: café; "now", or later?\nBo: £5 | no', "Zoë asks. "), (" null", "NA"), ("007", "1.50")]
OBJECTS = [{"dialogue": dialogue, "summary": summary} for dialogue, summary in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)


def table(header=("dialogue", "summary"), rows=PAIRS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return text.getvalue()


def examples(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return examples_of(read_source(name, "train", SamsumSettings()), SUMMARY_FORMAT, SourceReport(name, 0))


SAVINGS = {
    "clean.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "tabs.TSV": table(delimiter="\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "bom.csv": table().encode("utf-8-sig"),
    "cp1252.csv": table().encode("cp1252"),
    "utf16.csv": table(delimiter="\t").encode("utf-16"),
    "utf16-unmarked.csv": table().encode("utf-16-le"),
    "excel.csv": table(lineterminator="\r\n"),
    "crlf.csv": table().replace("\n", "\r\n"),
    "cr.csv": table().replace("\n", "\r"),
    "title.csv": "Chats, March\n\n" + table(),
    "sep-line.csv": "sep=;\n" + table(delimiter=";"),
    "empty-rows.csv": table(rows=[PAIRS[0], (), ("", ""), *PAIRS[1:], ()]),
    "header.csv": table((" Dialogue ", "SUMMARY")),
    "more-columns.csv": table(("", "summary", "dialogue", ""), [(1, b, a, "") for a, b in PAIRS]),
    "joined.csv": table(rows=PAIRS[:1]) + table(rows=PAIRS[1:]),
    "clean.jsonl": JSONL,
    "windows.jsonl": (JSONL + "\n").replace("\n", "\r\n").encode("utf-16"),
    "lines.json": JSONL,
    "array.json": json.dumps(OBJECTS, indent=2),
    "array.jsonl": json.dumps(OBJECTS),
    "keyed.json": json.dumps({"version": 1, "data": OBJECTS}),
    "keys.jsonl": JSONL.replace('"dialogue"', '"Dialogue "'),
    "numbers.jsonl": JSONL.replace('"1.50"', "1.50"),
}


@pytest.mark.parametrize("name", SAVINGS)
def test_each_way_of_saving_gives_the_same_rows(name):
    assert [(example.content, example.answer) for example in examples(name, SAVINGS[name])] == PAIRS


def test_rows_know_their_lines():
    assert [example.place for example in examples("a.csv", "Title\n" + table())] == ["line 3", "line 5", "line 6"]
    assert [example.place for example in examples("a.jsonl", "\n" + JSONL)] == ["line 2", "line 3", "line 4"]


def test_long_cells_and_unicode_line_separators_stay_whole():
    text = "a\u2028b\x85" * 100_000
    assert examples("a.csv", table(rows=[(text, "b")]))[0].content == text
    assert examples("a.jsonl", json.dumps({"dialogue": text, "summary": "b"}, ensure_ascii=False))[0].content == text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "dialogue,summary\na,b\nc,d,e\n", "line 3: 3 cells under 2"),
        ("a.csv", 'dialogue,summary\na,b\n"open,d\ne,f\n', "line 3: the quotes"),
        ("a.csv", "dialogue,summary,Summary\na,b,c\n", "two columns are named summary"),
        ("a.csv", "input;output\na;b\n", "Its columns are: 'input', 'output'"),
        ("a.csv", "", "has no rows"),
        ("a.csv", "dialogue,summary\né,é\n".encode() + b"\xff,b\n", "line 3: these bytes are not valid utf-8"),
        ("a.jsonl", JSONL + '{"dialogue": "a", "summary": "b"\n' + JSONL, "line 4: invalid JSON"),
        ("a.jsonl", JSONL + '{"dialogue": oops}\n', "line 4, column 14: invalid JSON"),
        ("a.jsonl", JSONL + '"text"\n', "line 4: this is not a JSON object"),
        ("a.jsonl", '{"dialogue": "a", "summary": "b", "summary": "c"}', "summary is given twice"),
        ("a.json", json.dumps({"train": OBJECTS, "test": OBJECTS}), r"several arrays of rows \(train, test\)"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.docx", "", "Cannot tell how to read"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_damaged_file_is_refused_with_its_line(name, content, message):
    with pytest.raises(InputError, match=message):
        examples(name, content)
