"""Columns and labels as people keep them, and the files that hold them beside CSV."""

import datetime
import json

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dsource import DsourceError
from dsource.sources import TableSource, from_path
from dsource.sources.encoding import Recorded
from dsource.sources.summary import ReadingWarning

pytestmark = pytest.mark.filterwarnings("ignore::dsource.sources.summary.ReadingWarning")
N = np.arange(120)
MONTHS = [datetime.date(2000 + n // 12, n % 12 + 1, 1) for n in range(120)]
MONTH_DAYS = [(month - datetime.date(1970, 1, 1)).days for month in MONTHS]


def table(tmp_path, columns, **options):
    rows = zip(*columns.values(), strict=True)
    lines = [",".join(f'"{cell}"' for cell in row) for row in [list(columns), *rows]]
    (tmp_path / "d.csv").write_text("\n".join(lines), encoding="utf-8")
    return from_path(tmp_path / "d.csv", **options)


def everything(source):
    return source.get_examples("train", range(source.get_epoch_length("train")))


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (1_700_000_000 + 3 * N, 1_700_000_000 + 3 * N),
        ([f"2024-03-01 10:{n // 60:02}:{n % 60:02}" for n in N], 19783 + (36_000 + N) / 86_400),
        ([f"1 Mar 2024 10:00:00.{n:03}" for n in N], 19783 + (36_000 + N / 1000) / 86_400),
        ([f"{n // 6}:{n % 6}0" for n in N], N / 144),
        *[([month.strftime(form) for month in MONTHS], MONTH_DAYS) for form in ("%Y%m%d", "%Y-%m", "%Y%m", "%m/%Y")],
        *[([month.strftime(form) for month in MONTHS], MONTH_DAYS) for form in ("%B %Y", "%b-%y", "%Y%m%d000000")],
        *[([month.strftime(form) for month in MONTHS], MONTH_DAYS) for form in ("%d%b%Y", "%a %b %d %H:%M:%S %Y")],
        ([month.strftime("%a, %d %b %Y 00:00:00 GMT") for month in MONTHS], MONTH_DAYS),
        ([f"1970-W{week:02}" for week in range(2, 50)], 4 + 7 * np.arange(48)),
        ([f"{day}011970" for day in range(10, 31)], np.arange(9, 30)),
        ([f"{month.year}-Q{month.month // 3 + 1}" for month in MONTHS[::3]], MONTH_DAYS[::3]),
        *[([form.format(n / 4) for n in N], N / 4) for form in ("{} kg", "{}km/h", "USD {}", "{} €", "R$ {}", "{} m²")],
        ([f"{n},5 °C" for n in N], N + 0.5),
        ([f"{n} year{'s' * int(n != 1)}" for n in N], N),
        ([f"{n:05}" for n in N], N),
        ([f"{'<' * int(n % 9 == 0)}{n / 8}" for n in N], N / 8),
        ([f"{'>' * int(n == 7)}{n} mg/L" for n in N], N),
    ],
    ids=lambda cells: str(cells[1]),
)
def test_numbers_and_dates_keep_their_values(tmp_path, cells, numbers):
    source = table(tmp_path, {"a": cells, "label": N[: len(cells)] % 2})
    np.testing.assert_allclose(everything(source)[0]["a"], numbers, rtol=0, atol=1e-4 * np.std(numbers))
    np.testing.assert_allclose(
        everything(source.encoded())[0][:, 0], (numbers - np.mean(numbers)) / np.std(numbers), atol=1e-4
    )


@pytest.mark.parametrize(
    ("key", "cells", "kind"),
    [
        ("user_id", N // 2 + N % 7, "category"),
        ("movieId", N % 100, "category"),
        ("user_id", N * 7, None),
        ("zip", [f"{n * 31:05}" for n in N], "category"),
        ("children", ["0", "1", "2", "3+"] * 30, "category"),
        ("place", ["1st", "2nd", "3rd"] * 40, "category"),
        ("room", [f"room {n}" for n in N], "text"),
        ("amount", 202_400 + N, "number"),
        ("paid", N % 50, "number"),
    ],
)
def test_kinds(tmp_path, key, cells, kind):
    assert table(tmp_path, {key: cells, "v": N / 7, "label": N % 2}).layout.features.get(key) == kind


@pytest.mark.parametrize("forms", [("{} kg", "{} g"), ("${}", "{}€"), ("{}", "{}k")])
def test_several_units_in_a_column_are_refused(tmp_path, forms):
    with pytest.raises(DsourceError, match="'a' has numbers in several units"):
        table(tmp_path, {"a": [forms[n % 2].format(n) for n in N], "label": N % 2})


def test_numbers_may_name_the_columns(tmp_path):
    lands = [f"land{n}" for n in N]
    source = table(tmp_path, {"country": lands, 2019: N / 7, 2020: N * 50}, label_key="")
    assert (source.layout.splits, list(source.layout.features)) == ({"train": 120}, ["country", "2019", "2020"])
    for header in [2019], [400, 410, 420, 430]:
        with pytest.raises(DsourceError, match="row 1 could be a header or an example"):
            table(tmp_path, {"country": lands, **{key: N**2 % key / 7 for key in header}}, label_key="")
    assert table(tmp_path, {"a": lands, 2019: 1900 + N, 2020: 1950 + N}, label_key="").layout.splits == {"train": 121}


def test_null_is_a_class_among_words_and_no_label_among_numbers(tmp_path):
    with pytest.warns(ReadingWarning, match="'null' is read as a class"):
        assert everything(table(tmp_path, {"v": [1, 2, 3], "label": ["null", "alt", "null"]}))[1].tolist() == [1, 0, 1]
    assert everything(table(tmp_path, {"v": [1, 2, 3], "label": [1, "null", 0]}))[1].tolist() == [1, 0]


TAGS = [["a"], ["a", "b"], ["b", "c"], ["a", "b", "c"], ["c"], []]
FLAGS = [[int(tag in tags) for tag in "abc"] for tags in TAGS]


@pytest.mark.parametrize("write", [" ".join, "|".join, ", ".join, ";".join, str], ids=range(5))
def test_tags_in_a_cell(tmp_path, write):
    source = table(tmp_path, {"v": range(6), "label": list(map(write, TAGS))})
    spec = source.get_input_spec("train")[1]
    assert (everything(source)[1].tolist(), spec.class_names, spec.multi_hot) == (FLAGS, ("a", "b", "c"), True)


def test_tags_in_lists_in_columns_and_in_rows(tmp_path):
    for lists in TAGS, FLAGS, [list(map("abc".index, tags)) for tags in TAGS]:
        pq.write_table(pa.table({"v": range(6), "labels": lists}), tmp_path / "d.parquet")
        assert everything(from_path(tmp_path / "d.parquet"))[1].tolist() == FLAGS
    columns = dict(zip("abc", np.transpose(FLAGS), strict=True))
    assert everything(table(tmp_path, {"v": range(6), **columns}, label_key="a,b,c"))[1].tolist() == FLAGS
    files = [f"{n}.png" for n in range(6)]
    for file in files:
        Image.new("L", (2, 2)).save(tmp_path / file)
    assert everything(table(tmp_path, {"file": files, **columns}))[1].tolist() == FLAGS
    rows = [(file, tag) for file, tags in zip(files, TAGS, strict=True) for tag in tags or [""]]
    source = table(tmp_path, dict(zip(["file", "label"], zip(*rows, strict=True), strict=True)), shuffle=False)
    assert next(iter(source.get_inputs("train", 6)))[1].numpy().tolist() == FLAGS


@pytest.mark.parametrize(
    "classes",
    [
        ["very good", "good", "bad", "very bad", "neutral"],
        ["tomato healthy", "tomato blight", "potato healthy", "potato blight", "corn healthy", "corn blight"],
        ["tiger", "cat", "tiger cat", "dog", "hot dog"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "cock"],
        ["[0, 10]", "[10, 20]"],
        ["Salem, OR", "Portland, OR", "Portland, ME"],
    ],
)
def test_names_of_several_words_stay_classes(tmp_path, classes):
    assert table(tmp_path, {"v": N, "labels": np.resize(classes, 120)}).layout.label.spec.class_names == tuple(
        sorted(classes)
    )


RECORDS = [
    {"age": 1.234, "town": "Köln", "joined": "2021-03-14", "ok": True, "label": "no"},
    {"age": None, "town": "Oslo", "joined": "2020-11-02", "ok": False, "label": "yes"},
    {"age": 52, "town": None, "joined": "1970-01-25", "ok": True, "label": "no"},
]
READ = {"age": [1.234, 26.617, 52], "age (missing)": [0, 1, 0], "town": [0, 1, 2], "joined": [18700, 18568, 24]}
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def assert_reads_the_records(source):
    features, labels = everything(source)
    assert (features.pop("ok").tolist(), labels.tolist(), list(features)) == ([1, 0, 1], [0, 1, 0], list(READ))
    np.testing.assert_allclose(list(features.values()), list(READ.values()), rtol=1e-6)


@pytest.mark.parametrize(
    "text",
    [
        LINES,
        "\ufeff" + LINES.replace("null", "NaN").replace("\n", "\r\n\r\n"),
        LINES.replace("52", '"52"'),
        json.dumps(RECORDS, indent=2),
        json.dumps({"version": 2, "data": RECORDS}),
        json.dumps({key: {n: record[key] for n, record in enumerate(RECORDS)} for key in RECORDS[0]}),
        json.dumps({key: [record[key] for record in RECORDS] for key in RECORDS[0]}),
        json.dumps({"columns": list(RECORDS[0]), "data": [list(record.values()) for record in RECORDS]}),
        json.dumps(dict(enumerate(RECORDS))),
    ],
    ids=range(9),
)
def test_json(tmp_path, text):
    (tmp_path / "data.json").write_text(text, encoding="utf-8")
    assert_reads_the_records(from_path(tmp_path))


def test_nested_records_become_columns_and_bad_json_names_its_line(tmp_path):
    (tmp_path / "d.jsonl").write_text('{"home": {"rooms": 3}, "label": 1}\n' * 2)
    assert from_path(tmp_path).layout.features == {"home.rooms": "number"}
    (tmp_path / "d.jsonl").write_text(LINES + '{"age": ')
    with pytest.raises(DsourceError, match=r"not valid JSON.*line 4"):
        from_path(tmp_path)


def test_workbooks(tmp_path):
    workbook = openpyxl.Workbook()
    rows = [(record | {"joined": datetime.date.fromisoformat(record["joined"])}).values() for record in RECORDS]
    for sheet in workbook.create_sheet("Customers"), workbook.create_sheet("Notes"):
        for row in [["A title"], [], RECORDS[0], *rows]:
            sheet.append([None, *row])
    workbook.save(tmp_path / "d.xlsx")
    assert_reads_the_records(source := from_path(tmp_path))
    assert source.get_example_ids("train")[0] == "d.xlsx row 4"

    workbook["Notes"].title = "More"
    workbook.save(tmp_path / "d.xlsx")
    with pytest.raises(DsourceError, match=r"Customers, More.*sheet="):
        from_path(tmp_path)
    assert_reads_the_records(from_path(tmp_path, sheet="more"))

    workbook["Customers"].title, workbook["More"].title = "Train", "Test"
    workbook["Test"].merge_cells("F5:F6")
    workbook.save(tmp_path / "d.xlsx")
    assert from_path(tmp_path).get_examples("eval", range(3))[1].tolist() == [0, 1, 1]


def test_the_size_limit_counts_unpacked_bytes_against_the_containers_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("dsource.sources.preparation._memory_limit", lambda: (4_000_000, "container"))
    pq.write_table(
        pa.table({"note": ["x"] * 300 + ["x" * 1000] * 1700, "label": [0, 1] * 1000}), tmp_path / "d.parquet"
    )
    assert (tmp_path / "d.parquet").stat().st_size < 10_000
    with pytest.raises(DsourceError, match="quarter of this container's memory"):
        from_path(tmp_path)


def test_cells_are_given_as_stored_and_the_layout_says_what_the_rows_chose(tmp_path):
    source = table(tmp_path, {"id": [7, 8, 9], "v": ["1 kg", "2 kg", "3 kg"], "label": ["a", "", "b"]})
    cells = source.cells("train")
    assert {key: column.to_pylist() for key, column in cells.columns.items()} == {
        "id": ["7", "9"],
        "v": ["1 kg", "3 kg"],
        "label": ["a", "b"],
    }
    assert source.layout.chosen_by_data == ("class_names", "feature_key", "kinds", "label_key", "task")
    given = {"class_names": ["a", "b"], "feature_key": "v", "kinds": {"v": "number"}, "label_key": "label"}
    assert source.reopened(**given).layout.chosen_by_data == ()


def test_a_run_from_before_units_and_tags_were_read_gets_its_columns_as_it_had_them(tmp_path):
    days = [month.strftime("%Y%m%d") for month in MONTHS]
    columns = {"user_id": N % 100, "kg": [f"{n} kg" for n in N], "day": days, "label": ["a", "b", "a b"] * 40}
    recorded = Recorded({"kg": None, "day": None}, {"day": ((2e7,), (3e4,))}, (), ("a", "a b", "b"))
    layout = table(tmp_path, columns).as_recorded(recorded).layout
    assert (layout.features, layout.label.spec.class_names) == ({"kg": "text", "day": "number"}, ("a", "a b", "b"))


@settings(max_examples=25)
@given(
    cents=st.lists(st.integers(-(10**8), 10**8), min_size=3, max_size=6, unique=True),
    form=st.sampled_from(["{:.2f}", "{:,.2f}", "{:,.2f} kg", "EUR {:,.2f}", "{:.2f}%"]),
    is_european=st.booleans(),
)
def test_any_number_reads_back_from_any_spelling(tmp_path, cents, form, is_european):
    marks = str.maketrans(".,", ",.") if is_european else {}
    cells = [form.format(cent / 100).translate(marks) for cent in cents]
    table(tmp_path, {"a": cells, "label": [0] * len(cells)})
    np.testing.assert_allclose(everything(TableSource(tmp_path / "d.csv"))[0]["a"], np.divide(cents, 100), rtol=1e-6)
