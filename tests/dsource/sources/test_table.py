import bz2
import datetime
import gzip
import io
import json
import lzma
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from dsource import DsourceError, elements, nest
from dsource.sources import TableSource, from_path
from dsource.sources.summary import ReadingWarning
from dsource.vis.panels import Text, to_panel

CLEAN = """\
age,income,town,joined,note,label
23,1234.5,Köln,2021-03-14,"came late, and left very early too",no
45,-20.25,Oslo,2020-11-02,said that it was all fine,yes
,0.75,Köln,1970-01-25,had nothing more to add today,no
52,52000,Oslo,2022-07-09,asked for a call next week,yes
"""
SEMICOLONS = CLEAN.replace(", ", "#").replace(",", ";").replace("#", ", ")
HEADER, BODY = CLEAN.split("\n", 1)


def opened(tmp_path, content, name="d.csv", **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return TableSource(tmp_path / name, **options)


def everything(source, mode="train"):
    return source.get_examples(mode, range(source.get_epoch_length(mode)))


def zipped(data):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("d.csv", data)
    return file.getvalue()


def test_every_kind_of_column(tmp_path):
    source = opened(tmp_path, CLEAN)
    features, labels = everything(source)
    notes = features.pop("note")
    expected = {"age": [23, 45, 40, 52], "age (missing)": [0, 0, 1, 0], "income": [1234.5, -20.25, 0.75, 52000]}
    np.testing.assert_equal(features, expected | {"town": [0, 1, 0, 1], "joined": [18700, 18568, 24, 19182]})
    assert (notes[0], labels.tolist()) == (b"came late, and left very early too", [0, 1, 0, 1])
    specs = source.get_input_spec("train", 3)
    assert specs[0]["town"].class_names[:2] == ("Köln", "Oslo")
    for batch in source.get_dummy_inputs("train", 3), elements.peek(source.get_inputs("train", 3))[0]:
        assert [(a.shape, a.dtype) for a in nest.flatten(batch)] == [((3,), s.dtype) for s in nest.flatten(specs)]
    example = next(elements.examples_in(source.get_examples("train", [2])))
    shown = {name: part.text for name, part in to_panel(source.input_vis(*example)).parts_of_type(Text)}
    assert shown.items() >= {"age": "(missing)", "town": "Köln", "joined": "1970-01-25", "label": "no"}.items()


@pytest.mark.filterwarnings("ignore::dsource.sources.summary.ReadingWarning")
@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("\ufeff" + SEMICOLONS.replace("\n", "\r\n").replace(".", ","), {}),
        (SEMICOLONS.replace("1234.5", "1.234,5").replace(".25", ",25").replace(".75", ",75"), {}),
        (SEMICOLONS.replace(";", "\t").replace('"', ""), {"name": "d.tsv"}),
        (SEMICOLONS.replace(";", ", "), {}),
        (CLEAN.replace("1234.5", '"$1,234.50"').replace("-20.25", "(20.25)").replace("\n,", "\n#N/A,"), {}),
        (
            CLEAN.replace("2021-03-14", "14 Mar 2021")
            .replace("2020-11-02", "02/11/2020")
            .replace("1970-01-25", "25/1/1970"),
            {},
        ),
        (CLEAN.replace("Köln,1", " Ko\u0308ln ,1"), {}),
        (f"Customers, 2024\n\n{CLEAN}", {}),
        (f"sep=;\nExported:;2024-01-01;;;;\n;;;;;\n{SEMICOLONS};;;;;\nTotal;53215;;;;\n", {}),
        (f"Person,,Place,,Other,\n{HEADER}\nyears,EUR,,,,\n{BODY}\nSource: the shop\n", {}),
        (CLEAN.replace("\n45", f"\n\n  \n{HEADER}\n45"), {}),
        ("".join(f"{n - 1 if n else ''},{line},\n" for n, line in enumerate(CLEAN.splitlines())), {}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (gzip.compress(CLEAN.encode()), {"name": "d.csv.gz"}),
        (bz2.compress(CLEAN.encode()), {"name": "d.csv.bz2"}),
        (lzma.compress(CLEAN.encode()), {"name": "d.csv.xz"}),
        (zipped(CLEAN), {"name": "d.csv.zip"}),
        (f"# made by a, b, c, d, e, f\n# in 2024\n{HEADER}\n---,-,-,-,-,--\n{BODY}", {}),
    ],
    ids=range(19),
)
def test_a_spreadsheets_file_reads_like_a_clean_one(tmp_path, content, options):
    np.testing.assert_equal(everything(opened(tmp_path, content, **options)), everything(opened(tmp_path, CLEAN)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("label", "churned"), "age, income, town, joined, note, churned.*label_key"),
        ("label,target,v\n0,1,5\n1,1,6\n", "'label' and 'target' could each"),
        ("x,y,z\n0,1,5\n1,1,6\n", "clearly the label"),
        ("5.1,3.5,setosa\n4.9,3.0,virginica\n", "no header.*column1, column2, column3"),
        (CLEAN.encode("cp1252"), "not utf-8 text.*encoding=cp1252"),
        (CLEAN.encode("utf-16"), "not utf-8 text.*encoding=utf-16"),
        ('v,label\n"1,234",a\n"2,500",b\n', r"'1,234' \(d.csv row 2\).*decimal="),
        ("day,label\n01/02/2024,a\n03/04/2024,b\n", r"'01/02/2024' \(d.csv row 2\).*day_first"),
        (CLEAN + "1,2,3\n", "row 6 has 3 cells"),
        (CLEAN.replace('too"', "too"), "row 2 opens a quote"),
        ("v,class,passed\n1,7,no\n2,8,yes\n", "clearly the label"),
        ("v,target\n" + "".join(f"1,account {n}\n" for n in range(50)), "clearly the label"),
        ("<html lang is some>\n<p>a page of many words\n", "clearly the label"),
        ("it was good and we liked it,rare\nbad,a\nfine,b\n", "row 1 could be a header or an example"),
        (HEADER, "no rows"),
        ("", "is empty"),
        (",".join(["a"] * 20_001), "limit of 20,000"),
        (f"v,label\n1,a\n{'x' * 2**22},b\n", "limit of 1,048,576 bytes"),
    ],
    ids=range(18),
)
def test_what_could_be_misread_is_refused(tmp_path, content, message):
    with pytest.raises(DsourceError, match=message):
        opened(tmp_path, content)


def test_a_long_row_within_the_limit_is_read(tmp_path):
    source = opened(tmp_path, f"v,label\nshort,a\n{'x' * 900_000},b\n", feature_key="v", kinds={"v": "text"})
    assert list(map(len, everything(source)[0])) == [5, 900_000]


def test_a_table_past_the_memory_limit_is_refused_unread(tmp_path):
    with (tmp_path / "d.csv").open("wb") as file:
        file.truncate(2**42)
    with pytest.raises(DsourceError, match="quarter of this machine's memory"):
        TableSource(tmp_path / "d.csv")


def test_rows_go_by_their_numbers_in_the_file_and_none_is_lost_in_silence(tmp_path):
    content = 'A title\n\nv,note,label\n1,"two\nlines",a\n\n2,x,\nabout 3,x,b\n4,x,a\n5,x,b\n'
    with pytest.warns(ReadingWarning) as caught:
        source = opened(tmp_path, content)
    assert list(source.get_example_ids("train")) == [f"d.csv row {number}" for number in (4, 7, 8, 9)]
    assert "d.csv row 6 (no label)" in str(caught[0].message)
    assert "missing in d.csv row 7" in str(caught[1].message)


def test_quotes_in_a_tsv_file_swallow_no_rows(tmp_path):
    rows = ['"so" it was\t0', '"an open quote\t1', 'and its end"\t0']
    source = opened(tmp_path, "\n".join(["text\tlabel", *rows]), "d.tsv", kinds={"text": "text"}, feature_key="text")
    assert everything(source)[0].tolist() == [row[:-2].encode() for row in rows]
    with pytest.raises(DsourceError, match=r"row 302 .*quoting=false"):
        opened(tmp_path, "\n".join(["text\tlabel", *["plain\t0"] * 300, *rows[1:]]), "d.tsv")


@pytest.mark.parametrize(
    ("labels", "options", "values", "classes"),
    [
        ("10 2 10 2", {}, [1, 0, 1, 0], ("2", "10")),
        ("1.0 -1 1 -1", {}, [1, 0, 1, 0], ("-1", "1")),
        ("TRUE false True FALSE", {}, [1, 0, 1, 0], ("false", "true")),
        ("1 0 2 0", {"class_names": ["c", "b", "a"]}, [1, 0, 2, 0], ("c", "b", "a")),
        ("01 1 007 01", {}, [1, 2, 0, 1], ("007", "01", "1")),
        ("1.1 1.10 1.1", {"task": "classes"}, [0, 1, 0], ("1.1", "1.10")),
        ("None some None", {}, [0, 1, 0], ("None", "some")),
        ("250 90 310 75", {}, [250, 90, 310, 75], None),
        ("1 0 1 0", {"task": "regression"}, [1, 0, 1, 0], None),
    ],
)
def test_labels(tmp_path, labels, options, values, classes):
    source = opened(tmp_path, "v,Target\n" + "".join(f"7,{label}\n" for label in labels.split()), **options)
    assert (everything(source)[1].tolist(), source.get_input_spec("train")[1].class_names) == (values, classes)


def test_many_whole_numbers_need_a_task_unless_they_are_named_as_classes(tmp_path):
    rows = "".join(f"0.5,{n % 40}\n" for n in range(120))
    assert "40 classes" in str(opened(tmp_path, f"v,label\n{rows}"))
    with pytest.raises(DsourceError, match=r"from 0 to 39.*task=classes.*task=regression"):
        opened(tmp_path, f"v,age\n{rows}", label_key="age")


def test_na_is_a_class_unless_the_class_names_lack_it(tmp_path):
    content = "v,label\n1,EU\n2,NA\n3,AS\n"
    with pytest.warns(ReadingWarning, match="'NA' is read as a class"):
        assert everything(opened(tmp_path, content))[1].tolist() == [1, 2, 0]
    with pytest.warns(ReadingWarning, match=r"row 3 \(no label"):
        assert everything(opened(tmp_path, content, class_names=["EU", "AS"]))[1].tolist() == [0, 1]


def test_counters_are_left_out_and_a_column_that_gives_the_label_away_is_named(tmp_path):
    rows = "".join(f"{n + 1},{n},{['no', 'yes'][n % 2]},{n % 2}\n" for n in range(60))
    with pytest.warns(ReadingWarning, match="alive says the same as the label"):
        source = opened(tmp_path, f"S.No.,day,alive,survived\n{rows}", label_key="survived")
    assert set(everything(source)[0]) == {"day", "alive"}


@pytest.mark.parametrize(
    ("content", "features"),
    [
        ("# a b label\n 1.5   2\t0\n-2.5  30\t1 \n", {"a": [1.5, -2.5], "b": [2, 30]}),
        ('a,a,a.1,label\n1,2,"12,34,567.5",x\n', {"a": [1], "a.1": [2], "a.1.1": [1234567.5]}),
        ('a,label\n"he said \\"no, never\\" to it",x\n', {"a": [b'he said "no, never" to it']}),
    ],
)
def test_what_numpy_and_spark_write(tmp_path, content, features):
    np.testing.assert_equal(everything(opened(tmp_path, content))[0], features)


def test_an_encoded_row_depends_on_the_training_split_and_itself_alone(tmp_path):
    (tmp_path / "train.csv").write_text("v,town,label\n1,a,0.5\n3,b,2.5\n,a,1.5\n")
    (tmp_path / "val.csv").write_text("v,town,label\n4,new,1.5\n,b,9\n")
    source = TableSource(tmp_path, encode=True)
    train, held_out = everything(source), everything(source, "eval")
    np.testing.assert_equal(train[0], [[1, 0, 0, -1, 0], [0, 1, 0, 1, 0], [1, 0, 0, 0, 1]])
    np.testing.assert_allclose(train[1], [-(1.5**0.5), 1.5**0.5, 0], rtol=1e-6)
    np.testing.assert_equal(held_out[0], [[0, 0, 1, 2, 0], [0, 1, 0, 0, 1]])
    np.testing.assert_equal(source.get_examples("eval", [1])[0], held_out[0][1:])
    assert source.get_examples("train", [])[0].shape == (0, 5)


def test_a_long_table_is_read_in_blocks_and_shuffled_anew(tmp_path, monkeypatch, keeps_contract):
    monkeypatch.setattr("dsource.sources.tables.column_source._LONG_TABLE", 10)
    monkeypatch.setattr("dsource.sources.tables.column_source._BLOCK_ROWS", 32)
    for split, start in ("train", 0), ("val", 1000):
        lines = [f"{start + n},{n % 7},{'ab'[n // 51]}" for n in range(101)]
        (tmp_path / f"{split}.csv").write_text("\n".join(["v,w,label", *lines]))
    source = TableSource(tmp_path, encode=True, seed=1)
    keeps_contract(source)
    assert [len(y) for _, y in source.get_inputs("train", 8)] == [8] * 12 + [5]


def test_parquet_types_and_pictures(tmp_path, keeps_contract):
    moment = datetime.datetime(1970, 1, 3, 12, tzinfo=datetime.UTC)
    columns = {"at": [moment, None], "ok": [True, False], "v": [[1, 2], [3, 4]], "label": ["a", "b"]}
    columns["v"] = [{"type": 1, "size": None, "indices": None, "values": vector} for vector in columns["v"]]  # Spark's
    columns["label"] = [b"a", b"b"]
    pq.write_table(pa.table(columns | {"kind": pa.array(["y", "x"]).dictionary_encode()}), tmp_path / "d.parquet")
    expected = {"at": [2.5, 2.5], "at (missing)": [0, 1], "ok": [1, 0], "v": [[1, 2], [3, 4]], "kind": [1, 0]}
    np.testing.assert_equal(everything(TableSource(tmp_path / "d.parquet"))[0], expected)

    pixels, files = np.random.default_rng(0).integers(256, size=(20, 5, 6, 3), dtype="uint8"), []
    for picture in pixels:
        Image.fromarray(picture).save(file := io.BytesIO(), "PNG")
        files.append({"bytes": file.getvalue(), "path": None})
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["dog", "cat"]}}}})}
    for split, labels in {"train": [0, 1] * 10, "validation": [1] * 20, "test": [-1] * 20}.items():
        pq.write_table(pa.table({"img": files, "label": labels}, metadata=metadata), tmp_path / f"{split}.parquet")
    source = from_path(tmp_path, exclude="d.parquet")
    keeps_contract(source)
    np.testing.assert_allclose(everything(source)[0], pixels / 255, rtol=1e-6)
    assert "20 train, 20 val, 20 unlabeled" in str(source) and "(dog, cat)" in str(source)


def test_tables_and_arrays_are_read_on_another_backend_without_tensorflow(tmp_path):
    (tmp_path / "d.csv").write_bytes(CLEAN.encode())
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file.update(x=np.full((4, 6, 6), 51, "uint8"), y=[0, 1, 0, 1])
    code = """
import os, sys
os.environ["KERAS_BACKEND"] = "jax"
from dsource.sources import from_path
assert len(next(iter(from_path("d.csv", encode=True).get_inputs("train", 3)))[0]) == 3
x, _ = next(iter(from_path("d.h5", image_size=3).get_inputs("train", 2)))
assert x.shape == (2, 3, 3, 1) and abs(x - 0.2).max() < 1e-6
assert "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
