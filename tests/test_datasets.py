"""The loaders, on generated folders."""

import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image

from skad import CAEDetector
from skad.datasets import load_class_folders, load_ham10000, load_masks, load_mnist, load_mvtec


def touch(path):
    """An empty file will do, since the loaders decode nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def save(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path)


def replace_in(path, old, new):
    path.write_text(path.read_text().replace(old, new, 1))


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_mnist(folder, name="{}-{}-idx{}-ubyte", pack=bytes):
    """Each image is filled with its label, plus 100 on the test side."""
    for side, n, offset in [("train", 30, 0), ("t10k", 12, 100)]:
        labels = np.arange(n, dtype=np.uint8) // (n // 3)
        images = np.broadcast_to(labels[:, None, None] + offset, (n, 28, 28))
        (folder / name.format(side, "images", 3)).write_bytes(pack(idx(images)))
        (folder / name.format(side, "labels", 1)).write_bytes(pack(idx(labels)))


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("{}-{}-idx{}-ubyte", bytes),
        ("{}-{}.idx{}-ubyte", bytes),
        ("{}-{}-idx{}-ubyte.gz", gzip.compress),
        ("{}-{}-idx{}-ubyte.gz", bytes),
        ("kmnist-{}-{}-idx{}-ubyte.gz", gzip.compress),
    ],
)
def test_mnist(tmp_path, name, pack):
    write_mnist(tmp_path, name, pack)
    train, test = load_mnist(tmp_path), load_mnist(tmp_path, normal=2, subset="test")
    assert (train.X.shape, train.X.dtype) == ((10, 28, 28), np.uint8)
    assert (train.X == 1).all() and (train.y == 1).all()
    assert_array_equal(test.X[:, 0, 0], 100 + test.classes)
    assert_array_equal(test.y, np.where(test.classes == 2, 1, -1))
    assert (len(test.X), train.class_names, train.groups) == (12, [0, 1, 2], None)
    assert len(load_mnist(tmp_path, subset="all").X) == 42


def test_shuffling_is_seeded_and_on_by_default(tmp_path):
    write_mnist(tmp_path)

    def order(**options):
        return load_mnist(tmp_path, subset="test", **options).classes.tolist()

    assert order(shuffle=False) == sorted(order()) != order()
    assert order() == order() != order(random_state=1)


@pytest.mark.parametrize(
    ("pack", "damage", "message"),
    [
        (bytes, lambda data: data[:-1], "truncated"),
        (gzip.compress, lambda data: data[:-20], "truncated"),
        (bytes, lambda data: b"", "IDX file"),
        (bytes, lambda data: b"<html>Not found, sorry</html>", "IDX file"),
        (bytes, lambda data: idx(np.zeros((5, 28, 28), np.uint8)), "5 images, but .* 30 labels"),
    ],
)
def test_a_damaged_idx_file_is_named(tmp_path, pack, damage, message):
    write_mnist(tmp_path, pack=pack)
    path = tmp_path / "train-images-idx3-ubyte"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{path.name}.*{message}"):
        load_mnist(tmp_path)


def test_mnist_mistakes(tmp_path):
    with pytest.raises(FileNotFoundError, match="train-images-idx3-ubyte"):
        load_mnist(tmp_path)
    write_mnist(tmp_path)
    with pytest.raises(ValueError, match=r"class 7 is not among the classes \[0, 1, 2\]"):
        load_mnist(tmp_path, normal=7)
    with pytest.raises(ValueError, match="subset must be"):
        load_mnist(tmp_path, subset="valid")
    write_mnist(tmp_path, "other-{}-{}-idx{}-ubyte")
    with pytest.raises(ValueError, match="several data sets"):
        load_mnist(tmp_path)


@pytest.fixture
def ham(tmp_path):
    """The official layout, with two images each of 10 nevi and 2 melanomas."""
    lines = ["lesion_id,image_id,dx,dx_type,age,sex,localization"]
    for at in range(24):
        dx, method = ("nv", "follow_up" if at < 6 else "histo") if at < 20 else ("mel", "histo")
        lines.append(f"HAM_{at // 2},ISIC_{at:02},{dx},{method},,male,lower extremity")
        touch(tmp_path / f"HAM10000_images_part_{1 + at % 2}" / f"ISIC_{at:02}.jpg")
    (tmp_path / "HAM10000_metadata.csv").write_text("\n".join(lines) + "\n")
    return tmp_path


def numbers(data):
    return np.array([int(Path(path).stem[-2:]) for path in data.X])


def test_ham10000_keeps_a_lesion_on_one_side(ham):
    train, test = load_ham10000(ham), load_ham10000(ham, subset="test", random_state=5)
    assert (train.y.tolist(), sorted(test.y)) == ([1] * 16, [-1] * 4 + [1] * 4)
    assert not set(train.groups) & set(test.groups)
    assert set(load_ham10000(ham, shuffle=False).X) == set(train.X)
    assert set(load_ham10000(ham, split_seed=1).X) != set(train.X)


def test_ham10000_fields_belong_together(ham):
    data = load_ham10000(ham, subset="all")
    assert all(Path(path).is_file() for path in data.X)
    assert_array_equal(data.groups, [f"HAM_{at // 2}" for at in numbers(data)])
    assert_array_equal(data.classes, np.where(numbers(data) < 20, "nv", "mel"))
    assert_array_equal(data.follow_up, numbers(data) < 6)
    assert data.class_names == ["mel", "nv"]


def test_ham10000_follows_split_csv(ham):
    rows = "ISIC_21,test\r\nISIC_00,train\r\nISIC_22,train\r\nISIC_02, test\r\n,\r\n"
    (ham / "split.csv").write_bytes(f"Image_ID,Split\r\n{rows}".encode("utf-8-sig"))
    assert numbers(load_ham10000(ham)).tolist() == [0]
    assert sorted(numbers(load_ham10000(ham, subset="test"))) == [2, 21]


@pytest.mark.parametrize(
    ("row", "message"),
    [("ISIC_00,val", "'val'"), ("ISIC_99,test", "ISIC_99"), ("ISIC_01,test", "more than once")],
)
def test_a_wrong_split_csv_is_refused(ham, row, message):
    (ham / "split.csv").write_text(f"image_id,split\nISIC_01,train\n{row}\n")
    with pytest.raises(ValueError, match=rf"split\.csv.*{message}"):
        load_ham10000(ham)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("lesion_id,", "lesion_id;", "comma-separated"),
        ("HAM_1,", ",", "Line 4 .* no lesion_id"),
        (",nv,", ",NV,", "'NV'"),
        ("ISIC_01", "ISIC_00", "more than once"),
    ],
)
def test_wrong_metadata_is_refused(ham, old, new, message):
    replace_in(ham / "HAM10000_metadata.csv", old, new)
    with pytest.raises(ValueError, match=message):
        load_ham10000(ham)


@pytest.mark.parametrize("name", ["HAM10000_metadata.tab", "HAM10000_metadata"])
def test_ham10000_reads_the_metadata_of_harvard_dataverse(ham, name):
    expected, path = load_ham10000(ham, subset="all"), ham / "HAM10000_metadata.csv"
    lines = [
        "\t".join(f'"{cell}"' for cell in line.split(",")) for line in path.read_text().split("\n")
    ]
    path.rename(ham / name).write_text("\n".join(lines))
    data = load_ham10000(ham, subset="all")
    assert all(np.array_equal(data[field], expected[field]) for field in expected)


@pytest.mark.parametrize("mask", ["masks/{}.png", "Masks/{}.jpg", "A/{}.png", "gt/{}.bmp"])
def test_ham10000_never_takes_a_mask_for_its_image(ham, mask):
    expected = load_ham10000(ham, subset="all").X
    for path in expected:
        touch(ham / mask.format(Path(path).stem))
    assert_array_equal(load_ham10000(ham, subset="all").X, expected)
    Path(expected[0]).unlink()
    with pytest.raises(FileNotFoundError, match="1 of the 24"):
        load_ham10000(ham)


def test_ham10000_takes_copies_but_not_two_pictures_of_one_name(ham):
    touch(ham / "copy" / "ISIC_03.jpg")
    assert len(load_ham10000(ham, subset="all").X) == 24
    save(np.zeros((4, 4)), ham / "copy" / "ISIC_03.jpg")
    with pytest.raises(ValueError, match=r"ISIC_03.*different files"):
        load_ham10000(ham)


def test_ham10000_names_what_is_missing(ham):
    with pytest.raises(FileNotFoundError, match=r"HAM10000_metadata\.csv"):
        load_ham10000(ham / "HAM10000_images_part_1")
    (ham / "HAM10000_images_part_2" / "ISIC_03.jpg").unlink()
    with pytest.raises(FileNotFoundError, match=r"1 of the 24 .*ISIC_03"):
        load_ham10000(ham)


@pytest.fixture(params=["png", "jpg"])
def bottle(tmp_path, request):
    folder = tmp_path / "bottle"
    for name in ("train/good", "test/good", "test/cut", "test/dent"):
        for at in range(2):
            touch(folder / name / f"00{at}.{request.param}")
    for kind, value in [("cut", 255), ("dent", 1)]:
        for at in range(2):
            mask = np.zeros((8, 8))
            mask[: 2 + 2 * at, :4] = value
            save(mask, folder / "ground_truth" / kind / f"00{at}_mask.png")
    return folder


def test_mvtec(bottle):
    train, test = load_mvtec(bottle), load_mvtec(bottle, subset="test")
    assert {Path(path).parent for path in train.X} == {bottle / "train" / "good"}
    assert (train.masks.tolist(), train.class_names) == ([None, None], ["cut", "dent", "good"])
    assert_array_equal(test.y, np.where(test.classes == "good", 1, -1))
    for path, kind, mask in zip(test.X, test.classes, test.masks, strict=True):
        expected = bottle / "ground_truth" / kind / f"{Path(path).stem}_mask.png"
        assert Path(path).parent == bottle / "test" / kind
        assert mask == (None if kind == "good" else str(expected))


def test_masks_are_boolean_at_any_size(bottle):
    paths = load_mvtec(bottle, subset="test", shuffle=False).masks
    masks = load_masks(paths, (4, 16))
    assert (masks.shape, masks.dtype) == ((6, 4, 16), bool)
    assert masks.sum(axis=(1, 2)).tolist() == [8, 16, 8, 16, 0, 0]
    assert masks[1, :2, :8].all()
    assert load_masks(paths, 8).shape == (6, 8, 8)


def test_mvtec_names_what_is_missing(bottle):
    with pytest.raises(FileNotFoundError, match="one category"):
        load_mvtec(bottle.parent)
    (bottle / "ground_truth" / "cut" / "001_mask.png").unlink()
    with pytest.raises(FileNotFoundError, match=r"no mask for .*cut.001"):
        load_mvtec(bottle, subset="test")


@pytest.mark.parametrize("leftover", ["README.txt", "ground_truth/cut/.gitkeep"])
def test_mvtec_without_masks(bottle, leftover):
    expected = load_mvtec(bottle, subset="test")
    (bottle / "ground_truth").rename(bottle / "old")
    touch(bottle / leftover)
    test = load_mvtec(bottle, subset="test")
    assert_array_equal(test.X, expected.X)
    assert test.masks is None
    with pytest.raises(ValueError, match="has no masks"):
        load_masks(test.masks, 8)
    assert load_mvtec(bottle).masks.tolist() == [None, None]


def driver_of(path):
    return path.name.split("_")[0]


@pytest.fixture(scope="module")
def driving(tmp_path_factory):
    """Five drivers, with something bright in the picture whenever they are distracted."""
    folder, rng = tmp_path_factory.mktemp("driving"), np.random.default_rng(0)
    for driver in range(5):
        for activity, n in [("safe", 10), ("phone", 2), ("drinking", 2)]:
            for frame in range(n):
                pixels = rng.normal(80 + driver, 3, (16, 16))
                pixels[4:9, 4:9] += 150 * (activity != "safe")
                save(pixels, folder / activity / f"driver{driver}_{frame}.png")
    return folder


def test_class_folders(driving):
    train, test = (load_class_folders(driving, normal="safe", subset=s) for s in ("train", "test"))
    assert (train.classes.tolist(), train.groups) == (["safe"] * 40, None)
    assert sorted(test.y) == [-1] * 20 + [1] * 10
    assert not set(train.X) & set(test.X)
    assert_array_equal(test.classes, [Path(path).parent.name for path in test.X])
    assert train.class_names == ["drinking", "phone", "safe"]


@settings(derandomize=True, deadline=None, max_examples=15, database=None)
@given(st.floats(0.01, 0.99), st.integers(0, 99), st.integers(0, 99))
def test_a_driver_stays_on_one_side(driving, test_size, split_seed, random_state):
    split = {
        "normal": "safe",
        "groups": driver_of,
        "test_size": test_size,
        "split_seed": split_seed,
    }
    train = load_class_folders(driving, **split, random_state=random_state)
    test = load_class_folders(driving, **split, subset="test", shuffle=False)
    assert len(set(train.groups)) + len(set(test.groups)) == 5
    assert not set(train.groups) & set(test.groups)
    assert 0 < len(test.X) == 14 * len(set(test.groups)) < 70


def test_the_driving_recipe(driving):
    train, test = (
        load_class_folders(driving, normal="safe", groups=driver_of, subset=subset)
        for subset in ("train", "test")
    )
    detector = CAEDetector(max_epochs=3, random_state=0).fit(train.X, groups=train.groups)
    assert detector.score(test.X, test.y) == 1


def test_class_folder_mistakes(driving):
    with pytest.raises(ValueError, match=r"'good' is not among .*'safe'"):
        load_class_folders(driving, normal="good")
    with pytest.raises(ValueError, match="a folder for each class"):
        load_class_folders(driving / "safe", normal="safe")
    with pytest.raises(FileNotFoundError, match="nowhere"):
        load_class_folders(driving / "nowhere", normal="safe")
    with pytest.raises(ValueError, match="different groups"):
        load_class_folders(driving, normal="safe", groups=lambda path: "all")
    with pytest.raises(ValueError, match="needs a group"):
        load_class_folders(driving, normal="safe", groups=lambda path: None)
    with pytest.raises(ValueError, match="test_size"):
        load_class_folders(driving, normal="safe", test_size=20)
