import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from dsource import DsourceError, MissingModeError
from dsource.explain import explain
from dsource.sources import ImageFolderSource, for_inspection


def noise(seed, size=(24, 20)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8))


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


@pytest.fixture
def folder(tmp_path):
    for number in range(6):
        save(noise(number), tmp_path / "ab"[number % 2] / f"{number}.png")
    return tmp_path


def test_contract_on_an_untidy_folder(tmp_path, keeps_contract):
    root = tmp_path / "my photos [2024] *"
    for number in range(24):
        split, name = "train" if number < 18 else "Validation", ("chat (é)", "dog")[number % 2]
        name = name if split == "train" else name.replace("é", "e\u0301")
        save(noise(number, (20 + number, 40)), root / split / name / f"{number}.{('JPG', 'png', 'bmp')[number % 3]}")
    for clutter in (".DS_Store", "dog/._1.png", "dog/Thumbs.db", "dog/notes.txt", ".ipynb_checkpoints/1.png"):
        (root / "train" / clutter).parent.mkdir(exist_ok=True)
        (root / "train" / clutter).write_bytes(b"clutter")
    source = ImageFolderSource(root, image_size=(8, 10))
    keeps_contract(source)
    assert source.get_input_spec("eval")[1].class_names == ("chat (é)", "dog")
    assert source.get_epoch_length("train") == 18


@pytest.mark.parametrize("channels", [1, 3])
def test_every_kind_of_file_shows_the_same_picture(tmp_path, epoch, channels):
    pixels = np.full((32, 48), 255, np.uint8)
    pixels[:16, :24] = 64
    grey = Image.fromarray(pixels)
    colour, alpha = grey.convert("RGB"), Image.fromarray(np.where(pixels == 64, 255, 0).astype(np.uint8))
    dark = Image.new("L", grey.size, 64)
    turned = Image.Exif()
    turned[0x0112] = 6
    files = {
        "grey.jpg": (grey, {}),
        "palette.png": (colour.quantize(4), {}),
        "palette.gif": (colour.quantize(4), {}),
        "alpha.png": (Image.merge("RGBA", (dark, dark, dark, alpha)), {}),
        "grey-alpha.png": (Image.merge("LA", (dark, alpha)), {}),
        "cmyk.jpeg": (colour.convert("CMYK"), {}),
        "deep.png": (Image.fromarray(pixels.astype(np.uint16) * 257), {}),
        "really-png.jpg": (colour, {"format": "PNG"}),
        "no-suffix": (colour, {"format": "JPEG"}),
        "a.avif": (colour, {"quality": 100, "subsampling": "4:4:4"}),
        "a.webp": (colour, {"lossless": True}),
        "a.BMP": (colour, {}),
        "large.jpg": (colour.resize((480, 320), Image.Resampling.NEAREST), {}),
        "turned.jpg": (colour.rotate(90, expand=True), {"exif": turned}),
        "turned.png": (colour.rotate(90, expand=True), {"exif": turned}),
    }
    for name, (image, options) in files.items():
        save(image, tmp_path / "one" / name, **options)
    source = ImageFolderSource(tmp_path, image_size=(32, 48), channels=channels, rescale=False, shuffle=False)
    images = epoch(source.get_inputs("train", 4))
    assert len(images) == len(files)
    for name, image in zip(source.get_example_ids("train"), images, strict=True):
        assert np.abs(image - pixels[..., None].astype(float)).mean() < 3, name


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("most_checked", [100, 2])
def test_tensorflow_and_pillow_give_the_same_pixels(tmp_path, monkeypatch, epoch, channels, most_checked):
    monkeypatch.setattr("dsource.sources.folders.pictures.MOST_CHECKED", most_checked)
    monkeypatch.setattr("dsource.sources.folders.pictures._SAMPLE", most_checked)
    for seed, size in enumerate([(7, 9), (31, 45), (150, 131), (260, 301)]):
        colour, alpha = noise(seed, size), noise(9, size).getchannel(0)
        for name, image in {"a.jpg": colour, "b.jpg": alpha, "c.png": colour, "d.png": alpha}.items():
            save(image, tmp_path / f"{seed}{name}")
        save(Image.merge("RGBA", (*colour.split(), alpha)), tmp_path / f"{seed}e.png")
    source = ImageFolderSource(tmp_path, image_size=(22, 30), channels=channels, shuffle=False)
    np.testing.assert_array_equal(epoch(source.get_inputs("train", 8)), source.get_examples("train", range(20)))


@pytest.mark.parametrize("bits", [8, 12, 16])
@pytest.mark.parametrize("channels", [1, 3])
def test_white_in_16_bit_files_is_set_by_the_brightest_of_all(tmp_path, epoch, bits, channels):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    for name, share in {"bright": 1, "dim": 0.2}.items():
        row = b"\0" + np.full(2 * channels, round(share * (2**bits - 1)), ">u2").tobytes()
        header = chunk(b"IHDR", struct.pack(">IIBBBBB", 2, 2, 16, channels - 1, 0, 0, 0))
        content = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(2 * row)) + chunk(b"IEND", b"")
        (tmp_path / f"{name}.png").write_bytes(content)
    source = ImageFolderSource(tmp_path, image_size=2, rescale=False, shuffle=False)
    assert epoch(source.get_inputs("train", 2))[:, 0, 0].tolist() == [[255] * 3, [51] * 3]
    with pytest.raises(DsourceError, match=r"bright\.png.*greater bit_depth"):
        source.reopened(bit_depth=7).get_examples("train", [0])


def test_inspection_reads_small_pictures_at_their_own_size(folder):
    assert for_inspection(ImageFolderSource(folder)).get_examples("train", [0])[0].shape == (1, 24, 20, 3)
    assert for_inspection(ImageFolderSource(folder, image_size=8)).get_examples("train", [0])[0].shape == (1, 8, 8, 3)


def test_default_size_and_missing_eval(folder):
    source = ImageFolderSource(folder)
    assert source.get_examples("train", [0])[0].shape == (1, 256, 256, 3)
    with pytest.raises(MissingModeError):
        source.get_inputs("eval")


def test_a_class_called_train_is_a_class(folder):
    (folder / "a").rename(folder / "train")
    assert ImageFolderSource(folder).get_input_spec("train")[1].class_names == ("b", "train")


def test_unlabeled_test_folder_is_for_inference(tmp_path):
    for name in ("train/a/0.png", "train/b/1.png", "test/2.png"):
        save(noise(0), tmp_path / "archive" / name)
    source = ImageFolderSource(tmp_path, image_size=4)
    assert next(iter(source.get_inputs("infer", 2))).shape == (1, 4, 4, 3)
    with pytest.raises(MissingModeError):
        source.get_inputs("eval")


def test_broken_files_are_named_or_skipped_with_a_count(folder):
    (folder / "a" / "empty.png").touch()
    cut = save(noise(0, (90, 90)), folder / "b" / "cut.jpg")
    cut.write_bytes(cut.read_bytes()[:2000])
    with pytest.raises(DsourceError, match=r"(?s)2 broken files.*empty\.png.*cut\.jpg.*skip_broken"):
        ImageFolderSource(folder)
    with pytest.warns(UserWarning, match="Skipped 2 broken files"):
        source = ImageFolderSource(folder, skip_broken=True)
    assert (source.get_epoch_length("train"), len(source.skipped)) == (6, 2)


def test_damage_found_while_reading_is_named(folder):
    path = save(noise(0), folder / "a" / "abîmé.png")
    path.write_bytes(path.read_bytes()[:100] + bytes(200) + path.read_bytes()[300:])
    source = ImageFolderSource(folder, image_size=4)
    with pytest.raises(Exception, match="is broken") as caught:
        list(source.get_inputs("train", 3))
    assert f"{path} is broken" in explain(caught.value)
    with pytest.raises(DsourceError, match=r"abîmé\.png"):
        source.get_examples("train", range(7))


@pytest.mark.parametrize("side", [9000, 12_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(folder, side):
    data = (folder / "a" / "0.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    (folder / "a" / "vast.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(DsourceError, match=r"vast\.png.*limit of 67,108,864 pixels"):
        ImageFolderSource(folder)


def test_empty_folder(tmp_path):
    with pytest.raises(DsourceError, match="Found no data"):
        ImageFolderSource(tmp_path)
