import gzip
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

import unfreeze as uf
from tests.finetune.tuning_cases import blobs, mlp, write_table
from unfreeze.finetune.data.modality import Source
from unfreeze.finetune.data.reading import read_examples
from unfreeze.finetune.data.table_files import read_table
from unfreeze.finetune.tasks.task import Task

CLEAN = "size,price,kind\n1.5,1234.5,café\n-2,1000,tea\n0.25,12,café\n"
GERMAN = "size;price;kind\n1,5;1.234,5;café\n-2;1.000;tea\n0,25;12;café\n"
RECORDS = [
    {"size": a, "price": b, "kind": c} for a, b, c in [(1.5, 1234.5, "café"), (-2, 1e3, "tea"), (0.25, 12, "café")]
]
SAME = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": GERMAN,
    "spaces for thousands": GERMAN.replace("1.", "1\u00a0"),
    "quoted thousands": CLEAN.replace("1234.5", '"1,234.5"').replace("1000", '"1,000"'),
    "mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "windows-1252": GERMAN.encode("cp1252"),
    "old line ends": CLEAN.replace("\n", "\r"),
    "title": "Sales, by kind, 2024\n\n" + CLEAN,
    "title like the label": "Kind;;\n;;\n" + GERMAN,
    "sep": "sep=;\r\n" + GERMAN,
    "empty rows and columns": ",,,,\n" + "".join(f",{line},\n\n" for line in CLEAN.splitlines()),
    "case and spaces": CLEAN.replace("size,price,kind", " Size , PRICE,Kind ").replace(",tea", ", tea "),
    "index": "".join(f"{'' if n < 0 else n},{line}\n" for n, line in enumerate(CLEAN.splitlines(), -1)),
    "repeated header": CLEAN.replace("tea\n", "tea\nsize,price,kind\n"),
    "json lines": "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS)),
    "json array": json.dumps(RECORDS, indent=1),
}
REFUSED = {
    "row 3 has 2 cells": CLEAN.replace("-2,", ""),
    "row 2 has 4 cells": CLEAN.replace("1.5", "1,5"),
    "row 3, column 'price': the value is missing": CLEAN.replace("1000", ""),
    "row 3, column 'price': expected a number.*'n/a'": CLEAN.replace("1000", "n/a"),
    "row 3, column 'price': expected a finite": CLEAN.replace("1000", "1e999"),
    "row 3, column 'kind'.*missing label": CLEAN.replace("tea", "NA"),
    "row 4, column 'size'.*another decimal mark": GERMAN.replace("0,25", "0.25"),
    "row 2, column 'price': '1.234' may be a fraction or 1234": "size;price;kind\n1;1.234;a\n2;5;b\n",
    "row 3 has a quotation mark": CLEAN.replace("tea", '"tea'),
    "row 5 says 'Total'": CLEAN + "-0.25,2246.5,Total\n",
    "row 5 is not valid utf-8": CLEAN.encode() + b"1,2,caf\xe9\n",
    "row 2 is not valid JSON": '{"kind": "a"}\n{"kind": \n',
    "more than one column is named 'size'": CLEAN.replace("price", "size"),
    "no rows": "size,price,kind\n",
    "empty": "",
    "workbook": b"PK\x03\x04",
}


def read(path, content=None):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    table = read_table(path, ["kind"])
    kind = table.require("kind")
    numbers = [table.numbers(column).tolist() for column in table.columns if column != kind]
    return [*numbers, Task.read_column(table, kind, print).tolist()]


@pytest.mark.parametrize("form", SAME)
def test_every_form_gives_the_clean_table(tmp_path, form):
    assert read(tmp_path / "data.csv", SAME[form]) == [[row[key] for row in RECORDS] for key in RECORDS[0]]


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "data.parquet")
    assert read(tmp_path / "data.parquet") == read(tmp_path / "data.csv", CLEAN)


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_unclear_is_refused_with_its_row(tmp_path, message):
    with pytest.raises(uf.DataError, match=message):
        read(tmp_path / "data.csv", REFUSED[message])


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('kind\ttext\na\t"So it starts\nb\tand; so, it\nc\tends"\n', ['"So it starts', "and; so, it", 'ends"']),
        ('kind\ttext\na\t"Two\nlines, ""quoted"""\nb\tone\n', ['Two\nlines, "quoted"', "one"]),
        ("text\nOne, two\nThree, four\nFive, six\n", ["One, two", "Three, four", "Five, six"]),
    ],
)
def test_quotes_and_separators_in_texts(tmp_path, content, texts):
    (tmp_path / "data.tsv").write_text(content)
    assert list(read_table(tmp_path / "data.tsv", ["text"]).cells("text")) == texts


def test_numbers_need_no_header(tmp_path):
    (tmp_path / "data.csv").write_text("1.5,2\n3,4\n")
    table = read_table(tmp_path / "data.csv")
    assert [table.numbers(column).tolist() for column in table.columns] == [[1.5, 3], [2, 4]]


def test_gzip_and_workbooks(tmp_path):
    book = openpyxl.Workbook()
    for row in [["Sales"], [], list(RECORDS[0]), *(list(record.values()) for record in RECORDS)]:
        book.active.append(row)
    book.create_sheet("About", 0).append(["Exported in May"])
    book.save(tmp_path / "data.xlsx")
    clean, packed = read(tmp_path / "data.csv", CLEAN), gzip.compress(GERMAN.encode("cp1252"))
    assert read(tmp_path / "data.xlsx") == read(tmp_path / "data.gz", packed) == clean
    with pytest.raises(uf.DataError, match="ended before"):
        read(tmp_path / "data.gz", packed[:-9])


@pytest.mark.parametrize(
    ("content", "wanted", "rows"),
    [
        ("text,kind\nnice,good\nrude,bad\nmean,bad\n", "kind", 3),
        ("text,kind\nnice,0\nrude,2\nso so,1\nmean,1\n", "kind", 4),
        ("size,kind\n1,good\n5,bad\n9,average\n", "kind", 3),
        ("5.1,3,cat\n4.9,2,dog\n4.7,4,cat\n", "3", 3),
        ("5.1,3,cat\n4.9,2,dog\n4.7,4,cat\n", "dog", 3),
        ("1,5;1 234,5;a\n2;1 000;b\n3;12;a\n", "3", 3),
        ("7,1,0\n3,3,1\n2,2,1\n", "3", 3),
        ("nice,good\nrude,bad\nfine,good\n", "2", 3),
        ("400,410,420,kind\n1,2,3,a\n4,5,6,b\n", "kind", 2),
        ("text,spam\nbuy,spam\nhello,ham\n", "spam", 2),
    ],
)
def test_no_row_of_data_is_taken_for_a_header_or_a_summary(tmp_path, content, wanted, rows):
    (tmp_path / "data.csv").write_text(content)
    assert len(read_table(tmp_path / "data.csv", [wanted])) == rows


def test_a_table_in_many_pieces(tmp_path, monkeypatch):
    for name in (
        "table_files.CELLS_AT_ONCE",
        "numerals._CELLS_AT_ONCE",
        "features._NUMBERS_AT_ONCE",
        "spool._BYTES_IN_MEMORY",
    ):
        monkeypatch.setattr(f"unfreeze.finetune.data.{name}", 50)
    x, labels = blobs()
    source = Source([write_table(tmp_path / "data.csv", x, labels)], ignore=["kind"])
    examples = read_examples(uf.load(mlp(tmp_path / "model.onnx")), source)
    assert examples.feeds(range(119, -1, -1))["x"].tolist() == x[::-1].astype("f4").tolist()
