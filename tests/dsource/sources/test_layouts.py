"""Files as people lay them out. Each case gives the files, and what the description or the error must say."""

import gzip
import io
import re
import struct
import warnings
import wave

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from dsource import DsourceError
from dsource.sources import from_path, records
from dsource.sources.names import split_in
from dsource.sources.summary import ReadingWarning

X, Y = np.zeros((6, 4, 4), "uint8"), np.arange(6) % 2
TABLE = "age,town,label\n" + "".join(f"{20 + n},{'ab'[n % 2]},{['no', 'yes'][n // 3]}\n" for n in range(6))
UNLABELED = "age,town\n30,a\n31,b\n"


def encoded(suffix):
    file = io.BytesIO()
    if suffix == ".wav":
        with wave.open(file, "w") as sound:
            sound.setparams((1, 2, 8000, 0, "NONE", ""))
            sound.writeframes(bytes(160))
    elif suffix in (".png", ".jpg"):
        Image.fromarray(np.eye(4, dtype="uint8") * 255).save(file, "PNG")
    elif suffix == ".npy":
        np.save(file, X[0])
    else:
        file.write(b"some words")
    return file.getvalue()


def framed(data):
    length = struct.pack("<Q", len(data))
    return length + struct.pack("<I", records._checksum(length)) + data + struct.pack("<I", records._checksum(data))


def expanded(pattern):
    """Expand braces as a shell does."""
    group = re.search(r"\{(.*?)\}", pattern)
    if not group:
        return [pattern]
    choices = group[1].split(",")
    return [name for one in choices for name in expanded(pattern[: group.start()] + one + pattern[group.end() :])]


def write(root, files):
    """Write names or patterns, where `folder/` stands for two pictures, and dicts from names to contents."""
    for entry in files:
        for pattern, content in (entry if isinstance(entry, dict) else dict.fromkeys(entry.split())).items():
            for name in expanded(re.sub("/$", "/{0,1}.png", pattern)):
                path = root / name
                path.parent.mkdir(parents=True, exist_ok=True)
                write_file(path, content)


def write_file(path, content):
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.update(content)
    elif path.suffix == ".npz":
        np.savez(path, **content)
    elif path.suffix == ".parquet":
        pq.write_table(pa.table(content), path)
    elif isinstance(content, np.ndarray):
        np.save(path, content)
    elif isinstance(content, int):
        import tensorflow as tf

        example = tf.train.Example()
        example.features.feature["x"].float_list.value.append(0.5)
        example.features.feature["label"].int64_list.value.append(1)
        path.write_bytes(framed(example.SerializeToString()) * content)
    else:
        data = content.encode() if isinstance(content, str) else content or encoded(path.suffix)
        path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def case(name, *files, says=(), warns=None, refused=None, path=".", **options):
    return pytest.param(files, path, options, [says] if isinstance(says, str) else says, warns, refused, id=name)


PETS = "2 classes (cat, dog)"
LABELS = "id,label\n0,cat\n1,dog\n"
PIXELS = {f"pixel{n}": [0, 200, n, 7] for n in range(64)}
HUB_IMAGE = {"image": [{"bytes": encoded(".png"), "path": None}] * 4, "label": [0, 1, 0, 1]}
CASES = [
    case("wrapper", "images/{cat,dog}/ meta/classes.txt", says=["4 train.", PETS, "Left out: meta/classes.txt"]),
    case("archive", "a/a/{cat,dog}/ __MACOSX/a/cat/._0.png a/.DS_Store", says=["4 train.", PETS, "2 hidden"]),
    case("preview beside a wrapper", "pets/{cat,dog}/ cover.png", says=["4 train.", PETS], warns="cover.png"),
    case("figures beside a wrapper", "pets/{cat,dog}/ docs/", says=["4 train.", PETS], warns="docs/"),
    case("only a wrapper", "celeba/", says=["2 train.", "No label"]),
    case("one class in a split", "train/{cat,dog}/ val/cat/", says=["4 train, 2 val", PETS]),
    case("affixes", "{TrainSet,test_set,Validation-Data}/{cat,dog}/", says="4 train, 4 val, 4 test"),
    case(
        "doubled",
        "seg_train/seg_train/{cat,dog}/ seg_test/seg_test/{cat,dog}/ seg_pred/seg_pred/",
        says=["4 train, 4 test, 2 unlabeled", PETS],
    ),
    case(
        "nested copy",
        "x/{train,test}/{cat,dog}/ x/x/{train,test}/{cat,dog}/",
        says="4 train, 4 test",
        warns="second copy",
    ),
    case("images inside splits", "{train,val}/images/{cat,dog}/", says=["4 train, 4 val", PETS]),
    case("splits inside images", "images/{train,val}/{cat,dog}/", says=["4 train, 4 val", PETS]),
    case("splits inside classes", "{cat,dog}/{train,test}/", says=["4 train, 4 test", PETS]),
    case("splits joined to classes", "{train,test}_{cat,dog}/", says=["4 train, 4 test", PETS]),
    case("splits in file names", "{cat,dog}/{train_1,train_2,test_1}.png", says=["4 train, 2 test", PETS]),
    case("parts", "{part_1,part_2}/{cat,dog}/", says=["8 train.", PETS]),
    case("subfolders in classes", "cat/{siamese,tabby}/ dog/ dog/pug/", says=["8 train.", PETS]),
    case("subfolders in one class", "cat/{siamese,tabby}/ dog/", says=["6 train.", PETS]),
    case("twin subfolders", "{colour,grey}/{cat,dog}/", says="(colour, grey)", warns="class_level=2"),
    case("class_level", "{colour,grey}/{cat,dog}/", class_level=2, says=["8 train.", PETS]),
    case("wrapper named like a split", "training_data/{train,test}/{cat,dog}/", says=["4 train, 4 test", PETS]),
    case("one class with subfolders in val", "train/{cat,dog}/ val/cat/tabby/", says=["4 train, 2 val", PETS]),
    case("letters", "{W,X,Y}/", says="3 classes (W, X, Y)"),
    case("a measure for each picture", "cat/0.png dog/1.png", {"m.csv": "file,mean\n0.png,3\n1.png,4"}, says=PETS),
    case(
        "one-hot classes", "train/", {"train/_classes.csv": "filename, cat, dog\n0.png, 1, 0\n1.png, 0, 1"}, says=PETS
    ),
    case("undecodable labels", "{train,test}/", {"t.csv": b"file,label\n0.png,caf\xe9"}, refused="encoding="),
    case("gap before a count", {"train{00-5,01-5,03-4}.tfrec": 1}, says="3 train.", warns="train02"),
    case("class named train", "{bus,car,train}/", says="3 classes (bus, car, train)"),
    case("classes with split words", "{toy_train,test_tube,contest}/", says=["6 train.", "3 classes"]),
    case("valid and invalid", "{valid,invalid}/", says=["4 train.", "(invalid, valid)"]),
    case("masks as a class", "{mask,no_mask}/", says="(mask, no_mask)"),
    case("split or class", "train/{steam,diesel}/ {bus,car}/", refused="class_level=1.*exclude="),
    case("two folders for a split", "{train,val,validation}/{cat,dog}/", refused="val, validation.*exclude="),
    case("excluded", "{train,val,validation}/{cat,dog}/", exclude="val", says=["4 train, 4 val", "excluded"]),
    case("folds", "fold{1,2}/{train,val}/{cat,dog}/", refused="several data sets"),
    case("unknown test class", "train/{cat,dog}/ test/unknown/", says=["4 train, 2 unlabeled", PETS]),
    case("letter case of classes", "train/{cat,dog}/ test/{Cat,Dog}/", says=["4 train, 4 test", PETS]),
    case("class only in val", "train/{cat,dog}/ val/{cat,fox}/", warns="train lacks: fox"),
    case("classes in file names", "train/{cat,dog}.{0,1}.jpg test1/", says=["4 train, 2 unlabeled", PETS]),
    case("camera names", "{IMG,DSC}_{1,2}.jpg", says=["4 train.", "No label"]),
    case("unread kind of picture", "{cat,dog}/ cat/2.svg", says="4 train.", warns="cat/2.svg"),
    case("captions", "{cat,dog}/ {cat,dog}/{0,1}.txt", says=["pictures: 4 train.", PETS]),
    case("statistics", "{cat,dog}/", {"norm.npz": {"mu": Y}, "counts.csv": "class,n\ncat,2\ndog,2\n"}, says=PETS),
    case("pictures and arrays", "{cat,dog}/", {"d.npz": {"x": X, "y": Y}}, refused="format=pictures.*format=numpy"),
    case("format", "{cat,dog}/", {"d.npz": {"x": X, "y": Y}}, format="numpy", says=["6 train.", "cat/0.png"]),
    case(
        "lists of splits",
        "images/{cat,dog}/",
        {"meta/train.txt": "cat/0\ndog/0\ndog/1", "meta/test.txt": "cat/1"},
        says=["3 train, 1 test", PETS],
    ),
    case("list with labels", "images/", {"train.txt": "images/0.png 3\nimages/1.png 5\n"}, says="2 classes (3, 5)"),
    case(
        "label table",
        "train/ test/",
        {"labels.csv": LABELS, "sample_submission.csv": LABELS},
        says=["2 train, 2 unlabeled", PETS],
    ),
    case("table for each split", "{train,test}/", {"{train,test}.csv": LABELS}, says=["2 train, 2 test", PETS]),
    case(
        "table as the path",
        "img/",
        {"t.csv": "file,breed\n0.png,cat\n1.png,dog\n"},
        path="t.csv",
        says=["pictures", PETS],
    ),
    case(
        "hub metadata",
        "train/",
        {"train/metadata.jsonl": '{"file_name":"0.png","label":"cat"}\n{"file_name":"1.png","label":"dog"}'},
        says=PETS,
    ),
    case("one-hot table", "img/", {"t.csv": "image,cat,dog\n0,1.0,0.0\n1,0.0,1.0\n"}, says=PETS),
    case(
        "split column",
        "img/{0,1,2}.png",
        {"t.csv": "file,label,split\n0.png,cat,train\n1.png,dog,train\n2.png,cat,val"},
        says=["2 train, 1 val", PETS],
    ),
    case("table for test only", "train/{cat,dog}/ test/", {"test.csv": LABELS}, says=["4 train, 2 test", PETS]),
    case("row with no picture", "img/", {"labels.csv": LABELS + "77,cat\n"}, says="2 train.", warns=r"row 4 \(77\)"),
    case("picture with no row", "img/{0,1,2}.png", {"labels.csv": LABELS}, says="2 train.", warns="img/2.png"),
    case(
        "unclear label column", "img/", {"t.csv": "file,age,sex\n0.png,3,m\n1.png,4,f\n"}, refused="age, sex.*label_key"
    ),
    case("two labels for a picture", "img/", {"t.csv": "file,label\n0.png,cat\n0.png,dog\n"}, refused="row 3"),
    case(
        "table against folders",
        "cat/{0,1}.png dog/2.png",
        {"t.csv": "file,label\n0.png,cat\n1.png,dog\n2.png,dog"},
        refused="label_key",
    ),
    case("masks", "{train,val}/{images,masks}/", says=["masks: 2 train, 2 val", "(0, 255)"]),
    case("masks by split", "{images,annotations}/{training,validation}/", says="masks: 2 train, 2 val"),
    case("masks by suffix", "train/a{1,2}.jpg train_masks/a{1,2}_mask.png test/", says="masks: 2 train, 2 unlabeled"),
    case("masks in one folder", "all/{1,2}{,_mask}.png", says="masks: 2 train."),
    case("picture with no mask", "images/{0,1,2}.png masks/", says="2 train.", warns="images/2.png"),
    case(
        "masks with lists",
        "{JPEGImages,SegmentationClass}/a{1,2}.png",
        {"Sets/train.txt": "a1", "Sets/val.txt": "a2", "Sets/trainval.txt": "a1\na2"},
        says="masks: 1 train, 1 val",
    ),
    case(
        "texts",
        "r/{train,test}/{neg,pos}/{0,1}.txt r/train/{unsup/0,urls_neg}.txt r/README",
        says=["text files: 4 train, 4 test", "(neg, pos)"],
        warns="unsup",
    ),
    case("texts with no suffix", "{cat,dog}/{101,102}", says=["text files: 4 train.", PETS]),
    case("undecodable text", "cat/0.txt", {"dog/0.txt": b"caf\xe9"}, refused="0.txt is not utf-8.*encoding="),
    case(
        "sounds",
        "{cat,dog}/{0,1}.wav",
        {"testing_list.txt": "cat/1.wav"},
        says=["3 train, 1 test", "80 samples at 8,000 Hz", PETS],
    ),
    case(
        "sounds with a table",
        "audio/fold{1/0,2/1}.wav",
        {"meta/m.csv": "filename,fold,class\n0.wav,1,cat\n1.wav,2,dog"},
        says=["sounds: 2 train.", PETS],
    ),
    case("broken sound", "cat/0.wav", {"dog/0.wav": b"RIFF"}, refused="0.wav is broken"),
    case(
        "affixed arrays",
        {"d.npz": {"train_set_x": X, "train_set_y": Y, "TESTX": X[:2], "testY": np.int8([0, 1])}},
        says="6 train, 2 test",
    ),
    case(
        "npy files",
        {"{X_train,X_test}.npy": X, "{y_train,y_test}.npy": Y, "mean.npy": X[0]},
        says=["6 train, 6 test", "mean.npy"],
    ),
    case("npy in split folders", {"{train,val}/images.npy": X, "{train,val}/labels.npy": Y}, says="6 train, 6 val"),
    case(
        "one npz for each array",
        {"k-{train,test}-imgs.npz": {"arr_0": X}, "k-{train,test}-labels.npz": {"arr_0": Y}},
        says=["6 train, 6 test", "2 classes"],
    ),
    case("array shards", {"train_{0,1,3}.npz": {"x": X, "y": Y}}, says="18 train.", warns="train_2.npz"),
    case(
        "split indices",
        {"d.npz": {"x": X, "y": Y, "train_idx": [0, 1, 2], "test_idx": [4, 5]}},
        says="3 train, 2 test",
        warns="row 3",
    ),
    case("npy for each example", "{cat,dog}/{0,1}.npy", says=["4 train.", PETS]),
    case("npy for each class", {"{cat,dog}.npy": X}, refused="cat, dog.*label_key"),
    case("two array sets", {"{a,b}.npz": {"x": X, "y": Y}}, refused="a.npz.*b.npz.*exclude"),
    case(
        "two label arrays", {"d.npz": {"x": X, "fine_labels": Y, "coarse_labels": Y}}, refused="fine.*coarse.*label_key"
    ),
    case("arrays and a preview", "preview.png", {"d.npz": {"x": X, "y": Y}}, says=["6 train.", "preview.png"]),
    case(
        "hdf5 groups",
        {"d.h5": {f"{s}/{k}": v for s in ("Train", "test") for k, v in (("data", X), ("target", Y))}},
        says="6 train, 6 test",
    ),
    case(
        "hdf5 splits in groups",
        {"d.h5": {"images/train": X, "images/val": X, "labels/train": Y, "labels/val": Y}},
        says=["6 train, 6 val", "2 classes"],
    ),
    case(
        "hdf5 for each split",
        {
            f"{s}_cats.h5": {f"{s}_set_x": X, f"{s}_set_y": Y, "list_classes": [b"cat", b"dog"]}
            for s in ("train", "test")
        },
        says=["6 train, 6 test", PETS],
    ),
    case(
        "hdf5 for each array",
        {"split_train_x.h5": {"x": X}, "split_train_y.h5": {"y": Y.reshape(6, 1, 1, 1)}},
        says=["6 train.", "2 classes"],
    ),
    case("weights beside pictures", "{cat,dog}/", {"best.h5": {"model_weights/w": X}}, says=PETS),
    case("test records", {"train.tfrecord": 3, "testset.tfrecord": 2, "sub/notes.md": "x"}, says="3 train, 2 test"),
    case("wrapped records", {"d/{Train,VAL}/part-{0,1}.tfrec": 2}, says="4 train, 4 val"),
    case("missing shard", {"train-0000{0,2}-of-00004": 2}, says="4 train.", warns="00001-of-00004, train-00003"),
    case("records of no split", {"{train,more}.tfrecord": 2}, says="2 train.", warns="more.tfrecord"),
    case("records in two sizes", {"{small,large}/train.tfrec": 2}, refused="large, small"),
    case(
        "competition",
        {"train.csv": TABLE.replace("label", "Survived"), "test.csv": UNLABELED, "gender_submission.csv": LABELS},
        says=["6 train, 2 unlabeled", "Label: Survived"],
    ),
    case("table shards", {"train/part-{0,1}.csv.gz": TABLE, "valid/part-0.csv.gz": TABLE}, says="12 train, 6 val"),
    case(
        "features and labels",
        {"X_{train,test}.csv": UNLABELED, "y_{train,test}.csv": "kind\ncat\ndog\n"},
        says=["2 train, 2 test", PETS],
    ),
    case(
        "labels joined by id",
        {"train_values.csv": "id,v\n1,5\n0,6\n", "train_labels.csv": LABELS},
        says=["2 train.", PETS],
    ),
    case("table and plots", "plots/ figures/ README.txt", {"d.csv": TABLE}, says="table: 6 train."),
    case("two tables", {"{red,white}.csv": TABLE}, refused=r"red.csv, white.csv.*exclude.*\*\.csv"),
    case("two tables by pattern", {"{red,white}.csv": TABLE}, path="*.csv", says="12 train."),
    case("table and a lookup", {"d.csv": TABLE, "towns.csv": "town,size\na,1\n"}, says="6 train.", warns="towns.csv"),
    case("whole table beside splits", {"{all,train,test}.csv": TABLE}, says="6 train, 6 test", warns="all.csv"),
    case("other columns in test", {"train.csv": TABLE, "test.csv": TABLE.replace("age", "years")}, refused="lacks age"),
    case("tab-separated text", {"{train,dev}.txt": TABLE.replace(",", "\t")}, says="table: 6 train, 6 val"),
    case(
        "hub pictures",
        {"data/{train-00000-of-00001-1a2b3c4d5e,test-00000-of-00001-9f8e7d6c5b}.parquet": HUB_IMAGE},
        says=["4 train, 4 test", "image (4×4×1 float32)"],
    ),
    case("hub subsets", {"{en,fr}/train-00000-of-00001.parquet": HUB_IMAGE}, refused="en/train.*fr/train"),
    case("hub gap", {"train-0000{0,2}-of-00003.parquet": HUB_IMAGE}, says="8 train.", warns="train-00001-of-00003"),
    case("partitions", {"label={cat,dog}/part-0.parquet": {"v": [1, 2]}, "_SUCCESS": ""}, says=["4 train.", PETS]),
    case("pixel columns", {"d.parquet": {"label": [0, 1, 0, 1], **PIXELS}}, says="pixel0 to pixel63 (8×8×1 float32)"),
    case(
        "split by a column of any name",
        {"d.csv": "v,use,label\n1,train,a\n2,test,b\n3,train,b"},
        says="2 train, 1 test",
    ),
    case(
        "partition named train", {"label={bus,train}/part-0.parquet": {"v": [1, 2]}}, says=["4 train.", "(bus, train)"]
    ),
    case("empty shard", {"part-0.csv": TABLE, "part-1.csv": ""}, says="6 train.", warns="part-1.csv"),
    case("delta", {"part-{0,1}.csv": TABLE, "_delta_log/{0,1}.json": "{}"}, refused="Delta table"),
    case("versions", {"data_v{1,2}.csv": TABLE}, refused="data_v1.csv, data_v2.csv"),
    case("folds of a table", {"{train,test}_fold{0,1}.csv": TABLE}, refused="train_fold0.csv, train_fold1.csv"),
    case("copy of a table", {"{raw,data}/train.csv": TABLE}, refused="data/train.csv, raw/train.csv"),
    case("parts by year", {"sales_{2019,2020}.csv": TABLE}, says=["12 train.", "read as parts of one table"]),
    case("unread train", {"train.pkl": b"PK", "test.csv": TABLE}, refused="only test data.*train.pkl"),
    case("scripts", "train.py test.py", {"blood_test.csv": TABLE}, says="6 train."),
    case("unread test", {"train.csv": TABLE, "test.pkl": b"PK"}, says="6 train.", warns="test.pkl"),
    case("splits as suffixes", {"a.data": TABLE, "a.test": TABLE.replace("s\n", "s.\n")}, says=["6 test", "(no, yes)"]),
    case(
        "stand-in label", {"train.csv": TABLE, "test.csv": "age,town,label\n3,a,-1"}, says=["1 unlabeled", "(no, yes)"]
    ),
    case("two decimal marks", {"train.csv": "v,label\n1.5,a", "test.csv": "v;label\n1,5;a"}, refused="test.csv.*comma"),
    case(
        "numbers in text files",
        {"train/X_train.txt": " 1.5  2\n 2.5 -3\n", "train/y_train.txt": "1\n2\n", "train/subject_train.txt": "7\n7\n"},
        says=["2 train.", "column1, column2 (number)", "(1, 2)"],
        warns="subject_train",
    ),
    case("a line for each text", "{pos,neg}.txt", refused="Found no data"),
    case("names of absent pictures", {"t.csv": "file,label\n0.png,a\n1.png,b"}, warns="names files"),
    case("labels with no header", "img/", {"t.csv": "0.png,cat\n1.png,dog"}, says=["2 train.", PETS]),
    case(
        "names in other case", "img/{A,B}.png", {"t.csv": "file,label\na.png,cat\nb.png,dog"}, says=["pictures", PETS]
    ),
    case("decimal comma", "img/", {"t.csv": "file;target\n0.png;1,5\n1.png;2,25"}, says="a quantity"),
    case(
        "example answers",
        "train/ test/7.png",
        {"train.csv": LABELS, "sample.csv": "id,label\n7,cat"},
        says="1 unlabeled",
    ),
    case("unread labels", "img/", {"labels.json": "{}"}, says="No label", warns="labels.json"),
    case(
        "named lists", "a/{cat,dog}/", {"pets-test.txt": "cat/1.png 1 2"}, label_key="", says=["3 train, 1 test", PETS]
    ),
    case("test beside classes", "{cat,dog}/ test/{cat,dog}/", says=["4 train, 4 test", PETS]),
    case("class named test", "{cat,dog,test}/", says="3 classes", warns="exclude=test"),
    case("splits beside a query", "{box_train,box_test,query}/", refused="could be splits"),
    case("patients", "{101,102}/{0,1}/", warns="class_level=2"),
    case("masks of other names", "images/a{1,2}.png masks/b{1,2}.png", refused="class_level=1.*exclude="),
    case("masks beside a named folder", "CXR_png/a{1,2}.png masks/a{1,2}_mask.png", says="masks: 2 train."),
    case("split array", {"d.h5": {"x": X, "y": Y, "split": [b"train"] * 4 + [b"test"] * 2}}, says="4 train, 2 test"),
    case("split flags", {"d.npz": {"x": X, "y": Y, "is_train": [1, 1, 1, 1, 0, 0]}}, says="4 train, 2 test"),
    case("unmatched shards", {"x_{0,1}.npy": X, "y_{1,2}.npy": Y}, refused="y_1.npy would hold the labels of x_0"),
    case("npz for each example", {"s{0,1,2}.npz": {"x": X[0], "y": 1}}, says=["3 train.", "x (4×4 uint8)", "classes"]),
    case("predictions", {"X_train.npy": X, "y_{train,pred}.npy": Y}, says=["6 train.", "y_pred.npy"]),
    case("whole quantities", {"d.npz": {"x": X, "y": np.arange(6) * 997 + 5000}}, says="task=classes"),
    case("signs as labels", {"d.npz": {"x": X, "y": 2 * Y - 1}}, says="2 classes (-1, 1)"),
    case("array and a column", {"images.npy": X[:2], "labels.csv": "Label\ncat\ndog"}, says=["2 train.", PETS]),
    case("arrays named by a table", "feats/{0,1}.npy", {"labels.csv": LABELS}, says=["arrays: 2 train.", PETS]),
    case("captions in a table", "img/", {"t.csv": "file,caption\n0.png,a cat\n1.png,a dog"}, refused="captions"),
    case(
        "sentences as the label",
        "img/{0,1,2,3}.png",
        {"t.csv": "file,label\n" + "".join(f"{n}.png,a photo of {n} cats\n" for n in range(4))},
        refused="as captions do",
    ),
    case("shards with classes", "0000{0,1}/", {"0000{0,1}/0.cls": "7", "0000{0,1}/1.cls": "9"}, says="classes (7, 9)"),
    case("shards with captions", "0000{0,1}/ 0000{0,1}/{0,1}.txt", says=["4 train.", "No label"], warns="shards"),
    case("bare shards", "00000/00000000{1,2}.jpg 00001/00001000{1,2}.jpg", refused="shards.*class_level=0"),
    case("numbered classes", "0000{0,1}/", says="2 classes (00000, 00001)", warns="could be shards"),
    case("one-hot beside folders", "mon/0.png tue/1.png", {"t.csv": "file,cat,dog\n0.png,1,0\n1.png,0,1"}, says=PETS),
    case("labels by name", "img/", {"labels.json": '{"0.png": "cat", "1.png": "dog"}'}, says=PETS),
    case("settings beside a table", {"d.csv": TABLE, "config.json": '[{"a": 1}]'}, says="6 train."),
    case("json for each split", {"{train,test}.json": '{"v": 1, "label": "a"}\n' * 2}, says="2 train, 2 test"),
    case("archive", {"d.zip": b"PK"}, refused="Unpack"),
    case("workbook", {"d.xlsx": b"PK"}, path="d.xlsx", refused="is no workbook"),
    case("unknown option", {"d.csv": TABLE}, seconds=1, refused="no argument 'seconds'.*label_key"),
]


@pytest.mark.parametrize(("files", "path", "options", "says", "warns", "refused"), CASES)
def test_layout(tmp_path, files, path, options, says, warns, refused):
    write(tmp_path, files)
    if refused:
        with pytest.raises(DsourceError, match=refused):
            from_path(tmp_path / path, **options)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        description = from_path(tmp_path / path, **options).describe()
    assert [text for text in says if text not in description] == [], description
    said = " ".join(str(warning.message) for warning in caught if warning.category is ReadingWarning)
    if warns:
        assert re.search(warns, said) and re.search(warns, description), description
    else:
        assert not said


@pytest.mark.parametrize(
    ("split", "names"),
    [
        ("train", "train TRAIN Xtrain trainX training_set trainset train2017 x-train-0 train_val trainval"),
        ("val", "val valid Validation devset eval_data valSet"),
        ("test", "test testset TestData test1 t10k-images holdout PublicTest"),
        (None, "contest latest interval trainer restraint value devices train_test_split train_and_test"),
    ],
)
def test_split_names(split, names):
    assert {name: split_in(name) for name in names.split()} == dict.fromkeys(names.split(), split)


def test_too_many_files(tmp_path, monkeypatch):
    monkeypatch.setattr("dsource.sources.listing.MAX_FILES", 3)
    write(tmp_path, ["{cat,dog}/"])
    with pytest.raises(DsourceError, match="more than 3 files"):
        from_path(tmp_path)
