"""Files as tools and people write them: every row comes out as it went in, or an error names the line."""

import csv
import datetime
import decimal
import gzip
import io
import json
import sys

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offline_prompts.tables import Featuriser, Layout, cells, open_logs, read_table, write_table
from offline_prompts.tables.files import delimited, frames, sources
from offline_prompts_learners.product import inspect_logs


@pytest.fixture
def saved(tmp_path):
    def save(content, name="logs.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def rows_of(table):
    return table.astype(object).where(table.notna(), None).to_numpy().tolist()


@pytest.fixture(params=["whole", "in small pieces"])
def either_size(request, monkeypatch):
    """The second takes the paths of a large file: many batches, and texts as categories."""
    if request.param != "whole":
        for module, name, value in [
            (delimited, "_SAMPLE_LINES", 5),
            (delimited, "_BYTES_AT_ONCE", 30),
            (frames, "_ROWS_AT_ONCE", 2),
            (frames, "_LARGE_COLUMN", 0),
            (frames, "_MIN_REPEATS", 1),
        ]:
            monkeypatch.setattr(module, name, value)


CELL = st.text('ab1 ,;\t|"\né', min_size=1, max_size=6).filter(lambda text: text.strip(" \t"))


@given(st.lists(st.tuples(CELL, CELL, CELL), min_size=1, max_size=8), st.sampled_from(",;\t|"))
def test_rows_in_are_rows_out(tmp_path_factory, rows, separator):
    path = tmp_path_factory.mktemp("csv") / "logs.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("one", "two", "three"), *rows])
    assert rows_of(read_table(path)) == list(map(list, rows))


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize(
    "text",
    [
        "prompt,reward\nx,1\r\ny,0\rz,1\r\nx,1",
        "prompt,reward\nx,1\ny,0\n\ufeffprompt,reward\nz,1\nprompt,reward\nx,1\n",
        "sep=;\nprompt;reward\nx;1\ny;0;\nz;1\nx;1\n",
        'Results, May\n\nprompt\treward\n"x"\t1\ny\t0\n\t\nz\t1\nx\t1\n',
        ",,\n,prompt,reward\n,x,1\n,y,0\n,z,1\n,x,1\n",
    ],
)
def test_awkward_layouts_give_the_plain_table(text, saved):
    table = read_table(saved(text))
    assert list(table) == ["prompt", "reward"] and rows_of(table) == [["x", "1"], ["y", "0"], ["z", "1"], ["x", "1"]]


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("prompt,reward,query,age\nx,1,q,3\n", "line 9: a second header"),
        ("reward,prompt,query\n1,x,q\n", "line 9: a second header"),
        ("x,1,q,more\n", "line 9: 4 cells"),
        ("x,1\n", "line 9: 2 cells"),
        ('x,1,"he said\ny,0,ok\ny,1,a 5"\n', "line 9: a cell starts with a quote"),
        ('x,1,"never closed\ny,0,ok\n', "line 9: a cell starts with a quote"),
        ('x,1,"Hello" she said\n', "line 9: a cell starts with a quote"),
    ],
)
def test_a_line_that_is_no_row_is_named(rest, message, saved):
    with pytest.raises(ValueError, match=message):
        read_table(saved('prompt,reward,query\nx,1,"two\nlines"\n' + "y,0,ok\n" * 5 + rest))


@pytest.mark.usefixtures("either_size")
def test_json_keeps_strings_and_digits(saved):
    big = 2**63 - 7
    records = [{"a": "03-05-2024", "b": "09:30", "id": big}, {"a": "007", "b": "true", "id": big + 1}] * 2
    table = read_table(saved(lines(*records, {"a": "half \ud83d", "late": 0.5}, {"id": 10**25}), "logs.jsonl"))
    assert table["a"].tolist()[:5] == ["03-05-2024", "007", "03-05-2024", "007", "half ?"]
    assert table["b"].tolist()[:2] == ["09:30", "true"] and table["late"].count() == 1
    assert table["id"].dropna().tolist() == [big, big + 1, big, big + 1, 10**25]


@pytest.mark.parametrize("form", ["lines", "array", "indented array", "indented objects", "wrapped"])
def test_json_in_each_layout(form, saved):
    records = [{"prompt": "a", "user": {"age": 3}}, {"prompt": "b", "user": {"age": 4}}]
    text = {
        "lines": lines(*records),
        "array": json.dumps(records),
        "indented array": json.dumps(records, indent=1),
        "indented objects": "\n".join(json.dumps(record, indent=1) for record in records),
        "wrapped": json.dumps({"data": records, "meta": {"page": 1}}),
    }[form]
    assert read_table(saved(text, "export")).to_dict("list") == {"prompt": ["a", "b"], "user.age": [3, 4]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1}\n{"a": oops}\n{"a": 3}\n', "line 2 is not JSON"),
        ('{"a": 1}\n{"a": 2}\n{"a"', "line 3, the last, is cut short"),
        ('{"a": 1}\n7\n', "line 2 is not a JSON object"),
        ('[\n{"a": 1},\n{"a" 2}]', "line 3 is not JSON"),
        ('{"a": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=range(5),
)
def test_broken_json_is_named(text, message, saved):
    with pytest.raises(ValueError, match=message):
        read_table(saved(text, "logs.jsonl"))


def test_the_decimal_mark_is_the_files_and_doubt_is_an_error(saved):
    def rewards(*texts):
        return open_logs([saved(text, f"{at}.csv") for at, text in enumerate(texts)], Layout()).reward.tolist()

    german, plain = "prompt;reward;propensity\na;75;0,25\nb;3.400;0,75\n", "prompt,reward,propensity\na,3.400,0.5\n"
    assert rewards(german) == [75, 3400] and rewards(plain) == [3.4]
    assert rewards('prompt,reward,propensity\na,"3,400",0.5\n') == [3400]
    for texts in [(german, plain), ("prompt;reward\na;75\nb;3.400\n",)]:
        with pytest.raises(ValueError, match=r"the point in '3.400' may mark decimals or thousands"):
            rewards(*texts)


def test_counts_with_thousands(saved):
    logs = open_logs(saved('prompt,reward,n\na,"1,200","24,000"\nb,7,70\n'), Layout(trials="n"))
    assert logs.counts["rows"].tolist() == [24_000, 70]


def test_labels_match_however_whole_numbers_were_written(saved):
    parts = [saved("prompt,reward\n3,1\n1.10,0\n", "a.csv"), saved("prompt,reward\n3.0,1\n3.0,1\n1.1,0\n", "b.csv")]
    assert open_logs(parts, Layout()).prompts == ["1.1", "1.10", "3"]


def test_long_keys_stay_exact_and_rounded_ones_are_refused(saved, tmp_path):
    keys = [2**62 + at for at in range(6)]
    logs = saved("id,prompt\n" + "".join(f"{key},a\n" for key in keys))
    pq.write_table(pa.table({"id": [*keys, None], "reward": [*range(6), 9]}), tmp_path / "scores.parquet")
    assert open_logs(logs, Layout(feedback=tmp_path / "scores.parquet", join_on="id")).reward.tolist() == [*range(6)]
    with pytest.raises(ValueError, match="lost the key's last digits"):
        open_logs(logs, Layout(feedback=pd.read_parquet(tmp_path / "scores.parquet"), join_on="id"))


@pytest.mark.parametrize("index", [pd.Index(["x", "y"], name="user_plan"), pd.RangeIndex(5, 7, name="user_plan")])
def test_a_named_index_is_a_column(index, tmp_path):
    frame = pd.DataFrame({"prompt": ["a", "b"]}, index)
    frame.to_parquet(tmp_path / "logs.parquet")
    for source in (frame, tmp_path / "logs.parquet"):
        assert read_table(source)["user_plan"].tolist() == index.tolist()


def test_cells_that_are_json_inside_csv_and_a_column_of_quotations(saved):
    encoded = 'id,text,score\n"""k1""","""a \\""b\\""\\nc""",1\n"""k2""","""""",null\n'
    assert rows_of(read_table(saved(encoded))) == [["k1", 'a "b"\nc', "1"], ["k2", None, None]]
    assert read_table(saved('prompt,text\na,"""Hi"""\n'))["text"].tolist() == ['"Hi"']


def test_folders_patterns_partitions_and_standard_input(saved, tmp_path, monkeypatch):
    saved("Prompt,reward\nc,1\n", "parts/day=2/part-10.csv")
    saved(gzip.compress(b"prompt,reward\nb,oops\n"), "parts/day=2/part-9.csv.gz")
    saved(lines({"prompt": "a", "reward": 0}), "parts/day=1/part-0")
    for name in ("_SUCCESS", ".part-0.crc", "empty.csv"):
        saved("", f"parts/{name}")
    assert rows_of(read_table(tmp_path / "parts")[["prompt", "day"]]) == [["a", "1"], ["b", "2"], ["c", "2"]]
    assert read_table(f"{tmp_path}/parts/*/*.csv*")["prompt"].tolist() == ["b", "c"]
    with pytest.raises(ValueError, match=r"row 1 of \S+part-9.csv.gz: 'oops'"):
        open_logs(tmp_path / "parts", Layout())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(b"prompt,reward\na,1\n"))))
    assert inspect_logs("-")["rows"] == 1


def test_a_workbook_keeps_types_and_names_its_sheets(tmp_path):
    book = openpyxl.Workbook()
    for row in [["May"], [], ["prompt", "reward", "when"], ["007", 1.234, datetime.datetime(2024, 3, 5)], [], [7, 2]]:
        book.active.append(row)
    book.create_sheet("notes").append(["Ask the data team"])
    book.save(path := tmp_path / "logs.xlsx")
    assert rows_of(read_table(path)) == [["007", 1.234, datetime.datetime(2024, 3, 5)], [7, 2, None]]
    book.copy_worksheet(book.active).title = "June"
    book.save(path)
    with pytest.raises(ValueError, match="FILE#SHEET: 'Sheet', 'June'"):
        read_table(path)
    assert len(read_table(f"{path}#june")) == 2
    write_table(pd.DataFrame({"text": ["=1+1"], "id": [2**60]}), path)
    assert [(cell.value, cell.data_type) for cell in openpyxl.load_workbook(path).active[2]] == [
        ("=1+1", "s"),
        (str(2**60), "s"),
    ]


@pytest.mark.parametrize("name", ["logs.csv.gz", "logs.jsonl.gz", "logs.parquet", "logs.xlsx"])
def test_a_damaged_file_gives_one_line(name, tmp_path):
    path = tmp_path / name
    table = pd.DataFrame({"prompt": [f"p{at}" for at in range(60)], "reward": range(60)})
    write_table(table, path)
    whole, expected, refused = path.read_bytes(), rows_of(read_table(path)), 0
    rng = np.random.default_rng(0)
    for at in rng.integers(4, len(whole), 40):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            try:
                found = rows_of(read_table(path))
            except ValueError as error:
                assert "\n" not in str(error) and name in str(error)
                refused += 1
            else:
                assert found == expected or name == "logs.parquet"  # Its writers leave checksums out.
    assert refused >= 40


def test_limits_are_on_what_is_unpacked(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_BYTES", 2**21)
    pd.DataFrame({"prompt": np.zeros(10**6, int)}).to_parquet(tmp_path / "small.parquet")
    for path in (saved(gzip.compress(b"a,1\n" * 2**20), "small.csv.gz"), tmp_path / "small.parquet"):
        assert path.stat().st_size < 2**14
        with pytest.raises(ValueError, match="unpacked, it is over the limit"):
            read_table(path)


def test_long_cells(saved):
    too_long = "x" * (cells.MAX_CELL + 1)
    with pytest.raises(ValueError, match="line 3: a cell is over the limit"):
        read_table(saved(f"prompt,reward\na,1\n{too_long},1\n"))
    with pytest.raises(ValueError, match="row 1: the cell is over the limit"):
        open_logs(saved(lines({"prompt": too_long, "reward": 1}), "logs.jsonl"), Layout())
    with pytest.raises(ValueError, match="is not a number") as refusal:
        open_logs(saved(f"prompt,reward\na,{'7' * 10**6}x\n"), Layout())
    assert len(str(refusal.value)) < 200


LOGGED = pd.DataFrame(
    {
        "prompt": "a",
        "reward": 1,
        "user_amount": ["1.250,5", "0,75", "980", None, "2.100", "3"] * 3,
        "user_kind": ["1.0", "2.0", "Pro", "true", "007", "1.5"] * 3,
        "user_since": ["25/01/2024", "01/02/2024", "30/06/2024", None, "1/1/2024", "2/2/2024"] * 3,
    }
)
WHOLE = st.integers(-3, 3000)
SPELLED = {
    "user_amount": st.one_of(
        WHOLE, st.floats(0, 3000).map(lambda x: round(x, 2)), st.sampled_from(["1.234", "12,5", " 7 ", "n/a", "5%"])
    ),
    "user_kind": st.sampled_from([1, 1.0, "1", "1.0", 2, "PRO ", True, "TRUE", "007", 7, 1.5, "1.5", "new", "09:30"]),
    "user_since": st.one_of(
        st.dates(datetime.date(2024, 1, 1), datetime.date(2024, 7, 1)).map(str),
        st.sampled_from(["05/03/2024", "13/03/2024", "5 Mar 2024", "2024-03-05T10:00:00Z"]),
    ),
}


@pytest.fixture(scope="module")
def featuriser(tmp_path_factory):
    folder = tmp_path_factory.mktemp("featuriser")
    Featuriser.fit(open_logs(LOGGED, Layout(category=["user_kind"]))).save(folder)
    return Featuriser.load(folder)


@pytest.mark.parametrize("suffix", ["frame", "csv", "tsv", "jsonl", "parquet", "xlsx", "csv.gz"])
@given(
    st.lists(st.fixed_dictionaries({name: st.none() | one for name, one in SPELLED.items()}), min_size=1, max_size=4)
)
def test_any_cell_gives_the_same_features_in_a_file_and_in_a_request(featuriser, tmp_path_factory, suffix, requests):
    requests = [*requests, {"user_amount": "0,5", "user_kind": "new", "user_since": None}]
    source = pd.DataFrame(requests, dtype=object)
    if suffix != "frame":
        write_table(source, path := tmp_path_factory.mktemp("requests") / f"requests.{suffix}")
        source = path
    singly = np.concatenate([featuriser.observation(request) for request in requests])
    assert np.array_equal(featuriser.observations(read_table(source, keep_blank=True)), singly)


def test_typed_values_are_never_read_by_a_spelling(featuriser):
    def features(amount, kind, since):
        return featuriser.observation({"user_amount": amount, "user_kind": kind, "user_since": since}).tolist()

    plain = features("1,234", "1", "05/03/2024")
    assert plain != features("1.234", "1", "05/03/2024") and plain != features("1,234", "new", "05/03/2024")
    assert features(decimal.Decimal("1.234"), np.int8(1), datetime.date(2024, 3, 5)) == plain
    assert features(np.float64(1.234), 1.0, pd.Timestamp("2024-03-05")) == plain
