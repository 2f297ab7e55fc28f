"""File formats and sources."""

import csv
import datetime
import gzip
import json
import lzma
import re

import datasets
import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from negaposi_recipe.data.options import ReadOptions
from negaposi_recipe.data.sources import load_corpus, read_example_file
from negaposi_recipe.utils.errors import UserError
from tests.support.records import list_errors, make_call, make_messages, read_dicts
from tests.support.runs import save_jsonl


def test_a_runs_column_map_holds_where_the_first_record_lacks_the_column(tmp_path):
    record = {"history": ["Who?"], "response": "Ann."}
    path = save_jsonl(tmp_path / "test.jsonl", [record, record | {"facts": "by Ann"}])
    assert [example.knowledge for example in read_example_file(path, ReadOptions({"knowledge": "facts"}))] == [
        "",
        "by Ann",
    ]


ROWS = [
    {"prompt": "Price, please; in €?", "chosen": "1.50", "rejected": "15"},
    {"prompt": 'Say "hi"\nnow: ', "chosen": " hi", "rejected": "[no]"},
]


CSV = 'prompt,chosen,rejected\n"Price, please; in €?",1.50,15\n"Say ""hi""\nnow: ", hi,[no]\n'


FILES = {
    "clean.csv": CSV,
    "bom.csv": "\ufeff" + CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "blank.CSV": "\n" + CSV.replace("15\n", "15\n\n,,\n") + "\n\n",
    "case.csv": CSV.replace("prompt,chosen,rejected", "Prompt ,CHOSEN,Rejected"),
    "title.csv": 'Our prompt list, 2nd "draft\n,,\n' + CSV,
    "semi.csv": 'sep=;\nprompt;chosen;rejected;;\n"Price, please; in €?";1.50;15;;\n"Say ""hi""\nnow: "; hi;[no];;\n',
    "tabs.tsv": 'prompt\tchosen\trejected\nPrice, please; in €?\t1.50\t15\n"Say ""hi""\nnow: "\t hi\t[no]\n',
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
    "numbers.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS)).replace('"1.50"', "1.50").replace('"15"', "15"),
}


@pytest.mark.parametrize("name", [*FILES, "table.parquet"])
def test_files_as_people_save_them(tmp_path, name):
    if name in FILES:
        (tmp_path / name).write_bytes(FILES[name].encode())
    else:
        parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / name)
    found = [
        (e.prompt, e.response, e.rejected[0].text)
        for e in read_example_file(tmp_path / name, ReadOptions(prompt_format="raw"))
    ]
    assert found == [tuple(row.values()) for row in ROWS]


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_lists_in_cells(tmp_path, spell):
    record = {"history": ["a", "b's"], "knowledge": [["h", "r", "t"]], "response": "c", "rejected": ["d"]}
    record["error_spans"] = [[[0, 1]]]
    with (tmp_path / "d.csv").open("w", newline="") as file:
        csv.writer(file).writerows([record, [v if isinstance(v, str) else spell(v) for v in record.values()]])
    assert read_example_file(tmp_path / "d.csv") == read_dicts(record)


GOOD = '{"prompt": "a", "chosen": "b"}\n'


BAD_FILES = [
    ("d.jsonl", GOOD + '\n{"prompt": "a", "chosen": }', "line 3: not valid JSON"),
    ("d.jsonl", GOOD + '{"prompt": "a", "chosen": " "}', "line 2, field chosen: empty"),
    ("d.jsonl", '{"prompt": "a", "chosen": true}', "line 1, field chosen: expected text"),
    ("d.jsonl", '{"prompt": "a", "chosen": "\\ud83d"}', "line 1, field chosen: contains an unpaired"),
    ("d.jsonl", '{"prompt": "a", "chosen": "b", "chosen": "c"}', "line 1: .*given twice"),
    ("d.jsonl", '{"question": "a", "answer": "b"}', "line 1: .*found answer, question.*column_map"),
    ("d.jsonl", '{"messages": [{"role": "bot", "content": "a"}]}', r"line 1, field messages\[0\]: the role 'bot'"),
    ("d.jsonl", '{"history": ["a"], "response": "b", "knowledge": [["h", "r"]]}', "field knowledge: a triple"),
    ("d.jsonl", GOOD[:-2] + ', "rejected": "c", "error_spans": [[0, 5]]}', "field error_spans: .*1 characters"),
    ("d.jsonl", GOOD[:-2] + ', "rejected": "c", "error_spans": [0, 1]}', "field error_spans: expected"),
    ("d.jsonl", json.dumps({"prompt": "a" * 1_000_001, "chosen": "b"}), "line 1: .*1,000,000 characters"),
    ("d.jsonl", json.dumps({"history": ["a"] * 2001, "response": "b"}), "field history: more than 2,000 turns"),
    ("d.jsonl", "[" * 100_000, "line 1: not valid JSON"),
    ("d.jsonl", "", "no training examples"),
    ("d.json", f"[\n{GOOD[:-1]},\n5]", "line 3: expected a record"),
    ("d.json", f"[\n{GOOD[:-1]},\n", "never closed"),
    ("d.csv", 'prompt,chosen\n"a\nb",c\nd,\n', "line 4, field chosen: empty"),
    ("d.csv", "prompt,chosen\na,Yes, it is\n", "line 2: 3 cells"),
    ("d.csv", 'prompt,chosen\na,"b\nc,d\n', "line 2: a quotation mark"),
    ("d.csv", "history,response\n['a' 'b'],c\n", "line 2, field history: starts like a list"),
    ("d.csv", "question,answer\na,b\n", "no header with known columns.*column_map"),
    ("d.csv", "prompt,chosen\na,café\n".encode("cp1252"), r"line 2: not UTF-8.*dataset\.encoding"),
    ("d.csv", "prompt,chosen\na,b\n".encode("utf-16-le"), "line 1: not UTF-8"),
    ("d.csv", "question,chosen,rejected\na,Yes,No\n", "line 2, field prompt: missing.*column_map"),
    ("d.csv", "question,chosen,rejected\nWho is it?,It is Ann,It is Bo\n", "column_map.history=question"),
    ("d.csv", "prompt,chosen,rejeted\na,b,c\n", "line 2, field rejeted: unknown. If it is rejected"),
    ("d.csv", "prompt,chosen,\na,Yes, it is\n", "line 2: 3 cells under a header of 2"),
    ("d.csv", "history,response\na,b\n,c\n", "line 3, field history: empty"),
    ("d.csv", "dialogue_id,history,response\n1,a,b\n,c,d\n", "line 3, field dialogue_id"),
    ("d.parquet", "text", "not a Parquet file"),
    ("d.xlsx", "PK", "cannot read the workbook"),
    ("d.docx", "PK", "Save it as one of"),
    ("d.jsonl.gz", gzip.compress(GOOD.encode())[:-9], "not a complete gzip file"),
    ("d.csv", "history,chosen,rejected\na,One.\nTwo.,b\n", "line 2: 2 cells under a header of 3"),
    ("d.csv", 'history,chosen,rejected\na,b,"c\nd,e,f\ng,h,13"\n', "line 2: a quoted cell spans 3 lines"),
    ("d.tsv", 'history\tchosen\nSay it.\t"Hello"\n', "line 2: .*may be text or quoting"),
    ("d.csv", 'history,chosen,rejected\nAs JSON?,{},"[""a"", ""b""]"\n', "line 2, field rejected: .*rejected_format"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=[case[2] for case in BAD_FILES])
def test_bad_input_is_reported_with_its_location(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load_corpus(str(tmp_path / name))


def test_column_map(tmp_path):
    (path := tmp_path / "d.csv").write_text("Question,Good Answer,chosen\na,b,ignored\n")
    (example,) = load_corpus(str(path), options=ReadOptions({"prompt": "question", "chosen": "Good Answer"})).splits[
        "train"
    ]
    assert (example.context.strip(), example.response) == ("a", "b")
    with pytest.raises(UserError, match="maps fields to your columns"):
        load_corpus(str(path), options=ReadOptions({"question": "prompt"}))
    with pytest.raises(UserError, match="Did you mean good_answer"):
        load_corpus(str(path), options=ReadOptions({"prompt": "question", "rejected": "god answer"}))


def test_a_directory_keeps_its_splits(tmp_path):
    for name in "train.jsonl", "valid.jsonl", "test_a.jsonl", "test_b.json", "notes.jsonl":
        save_jsonl(tmp_path / name, [{"prompt": name, "chosen": "x"}])
    assert list(load_corpus(str(tmp_path)).splits) == ["train", "valid", "test_a", "test_b"]
    (tmp_path / "train.csv").touch()
    with pytest.raises(UserError, match="could be the train split"):
        load_corpus(str(tmp_path))


TABLE = [["history", "chosen", "rejected"], ["Où?", "Au café – à 9.", "Au bar."], ["How many?", "3", "2.5"]]
TABLE_RECORDS = [dict(zip(TABLE[0], row, strict=True)) for row in TABLE[1:]]
TABLE_TSV = "".join("\t".join(row) + "\r\n" for row in TABLE)


def save_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("d.tsv", TABLE_TSV.encode("utf-16"), "utf-8"),
        ("d.tsv", TABLE_TSV.encode("cp1252"), "cp1252"),
        ("d.tsv.xz", lzma.compress(TABLE_TSV.encode()), "utf-8"),
        ("d.json.gz", gzip.compress(json.dumps(TABLE_RECORDS).encode()), "utf-8"),
    ],
    ids=["utf-16", "cp1252", "xz", "gzip"],
)
def test_encodings_and_compression(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content)
    assert read_example_file(tmp_path / name, ReadOptions(encoding=encoding)) == read_dicts(*TABLE_RECORDS)


def test_a_workbook(tmp_path):
    rows = [["Our pairs"], [], *TABLE[:2], ["How many?", 3, 2.5]]
    assert read_example_file(save_workbook(tmp_path / "a.xlsx", notes=[["Prompt"]], pairs=rows)) == read_dicts(
        *TABLE_RECORDS
    )
    path = save_workbook(tmp_path / "b.xlsx", old=rows, new=[*rows, ["When?", datetime.date(2020, 1, 2), "No"]])
    with pytest.raises(UserError, match=r"sheets old, new.*dataset\.subset"):
        read_example_file(path)
    with pytest.raises(UserError, match=r"sheet new, row 6, field chosen.*format the cell as text"):
        read_example_file(path, ReadOptions(subset="new"))


def test_quotes_and_brackets_that_are_text(tmp_path):
    rows = [
        ['["x"] is what?', '"Dune" is a book.', '"It is bad.'],
        ["Where?", "Here.", "There."],
        ["Size?", "15", '13"'],
    ]
    (tmp_path / "d.tsv").write_text("".join("\t".join(row) + "\n" for row in [TABLE[0], *rows]))
    assert [
        [e.history[0].content, e.response, e.rejected[0].text] for e in read_example_file(tmp_path / "d.tsv")
    ] == rows


def test_offsets_index_a_cell_with_its_crlf(tmp_path):
    (tmp_path / "d.csv").write_bytes(b'history,rejected,error_spans\r\nWho?,"Hi.\r\nOk.\r\nBy Bo.","[[13, 15]]"\r\n')
    (negative,) = read_example_file(tmp_path / "d.csv")[0].rejected
    assert (negative.text, list_errors(negative)) == ("Hi.\nOk.\nBy Bo.", ["Bo"])


def test_invalid_records_can_be_skipped_and_are_each_listed(tmp_path, capsys):
    (tmp_path / "d.jsonl").write_text(GOOD + '{"prompt": "a", "chosen"\n' + '{"prompt": "a", "chosen": true}\n' + GOOD)
    assert len(read_example_file(tmp_path / "d.jsonl", ReadOptions(on_invalid="skip"))) == 2
    assert re.findall(r"Skipped: \S+ line (\d)", capsys.readouterr().err) == ["2", "3"]


def test_the_formats_that_datasets_writes(tmp_path):
    call = {"role": "assistant", "content": "", "tool_calls": [make_call("find", year=1999)]}
    records = [
        {"prompt": make_messages("Who?"), "chosen": make_messages("", "Ann")[1:], "rejected": [reply]}
        for reply in (call, make_messages("", "Bo")[1])
    ]
    dataset, expected = datasets.Dataset.from_list(records), read_dicts(*records)
    datasets.DatasetDict(train=dataset, validation=dataset).save_to_disk(tmp_path / "saved")
    (tmp_path / "clone/data").mkdir(parents=True)
    for name, indices in ("train-00000-of-00002", [0]), ("train-00001-of-00002", [1]), ("test-00000-of-00001", [0]):
        dataset.select(indices).to_parquet(tmp_path / f"clone/data/{name}.parquet")
    for source in "saved", "clone", "clone/data":
        assert load_corpus(str(tmp_path / source)).splits["train"] == expected

    column = pyarrow.array([json.dumps(record["rejected"]) for record in records], pyarrow.json_())
    parquet.write_table(
        pyarrow.Table.from_pylist(records).drop("rejected").append_column("rejected", column), tmp_path / "d.parquet"
    )
    assert read_example_file(tmp_path / "d.parquet") == expected


def test_splits_name_files_and_hold_out_of_train(tmp_path):
    for name in "train_feedback", "dev_feedback":
        save_jsonl(
            tmp_path / f"{name}.jsonl", [{"history": f"{name} {n}?", "response": f"It is {n}."} for n in range(20)]
        )
    options = ReadOptions(splits={"train": "train_feedback.jsonl", "valid": "train_feedback", "test": "dev_feedback"})
    assert {name: len(split) for name, split in load_corpus(str(tmp_path), 0, options).splits.items()} == {
        "train": 18,
        "valid": 2,
        "test": 20,
    }
