"""Labels in a CSV file, as people save them."""

import numpy as np
import pytest

import keras_capsules as kc
from tests.datasets.images.samples import smooth_images, write_classes

LABELS = ["cat", "dog", "épi"] * 4
ROWS = [(f"{row:05}.png", label) for row, label in enumerate(LABELS)]


def text(header="file,label", line="{},{}", rows=ROWS):
    return "".join(f"{each}\n" for each in [header, *(line.format(*row) for row in rows)])


@pytest.fixture
def load(tmp_path):
    write_classes(tmp_path / "data", smooth_images(len(ROWS)), ["photos"])

    def labels_by_file(content, **options):
        path = tmp_path / "labels.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        data = kc.datasets.load(tmp_path / "data", labels=path, **options)
        names = np.array(data.class_names)
        return {
            file.name: names[label > 0].tolist() if label.ndim else str(names[label])
            for x, y in ((data.x_train, data.y_train), (data.x_test, data.y_test))
            for file, label in zip(x.paths, y, strict=True)
        }

    return labels_by_file


SAME_TABLE = {
    "clean": text(),
    "semicolons and other columns": text("Filename;Width;Roi.X1;ClassId", "{};32;5;{}"),
    "tabs": text("file\tlabel", "{}\t{}"),
    "no header": text(""),
    "labels first": text("Category,Image", "{1},{0}"),
    "unusual headings": text("Bild,Art"),
    "a title": "Survey of 2024, all sites\n\n" + text(),
    "empty rows": text(line="{},{}\n,\n"),
    "quotes and spaces": text(line='"{}", "{}" '),
    "windows": text(line="photos\\{},{}").replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": text().encode("utf-16"),
    "cp1252": text().encode("cp1252"),
    "another machine's paths": text(line="C:\\Users\\me\\photos\\{},{}"),
    "upper case names": text(rows=[(name.upper(), label) for name, label in ROWS]),
    "no suffix": text(rows=[(name[:-4], label) for name, label in ROWS]),
    "zeros stripped": text("id,label", rows=[(int(name[:-4]), label) for name, label in ROWS]),
    "an index from pandas": text(",file,label", "{},{},{}", [(x, *y) for x, y in enumerate(ROWS)]),
    "one label capitalised": text().replace("cat", "Cat", 1),
    "two files joined": text(rows=ROWS[:5]) + text(rows=ROWS[5:]),
    "a column for each class": text(
        "file,cat,dog,épi",
        rows=[(name, ",".join(str(int(label == x)) for x in LABELS[:3])) for name, label in ROWS],
    ),
}


@pytest.mark.parametrize("form", SAME_TABLE)
def test_every_form_gives_the_same_labels(load, form):
    assert load(SAME_TABLE[form]) == dict(ROWS)


@pytest.mark.parametrize(
    "both",
    ["cat|dog", "cat;dog", '"dog, cat"', "\"['cat', 'dog']\"", "cat\n00000.png,dog"],
)
def test_several_labels(load, both):
    found = load(text(rows=[(ROWS[0][0], both), (ROWS[1][0], ""), *ROWS[2:]]))
    assert [found[name] for name, _ in ROWS[:3]] == [["cat", "dog"], [], ["épi"]]


def test_a_column_of_ticks_beside_labels_of_0_and_1_is_no_class(load):
    rows = [(name, at % 2, at // 6) for at, (name, _) in enumerate(ROWS)]
    assert load(text("file,label,checked", "{},{},{}", rows)) == {x: str(y) for x, y, _ in rows}


def test_a_comma_inside_one_name_does_not_split_it(load):
    assert load(text().replace("dog", '"tench, Tinca tinca"'))["00001.png"] == "tench, Tinca tinca"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (text("file,colour,shape", "{},red,{}"), "'colour', 'shape'. Row 2 reads.*label_columns"),
        (text() + "gone.png,cat\n", r"name no image.*row 14 \('gone.png'\)"),
        (text().replace("00001.png,dog", "00001.png,"), "no label: row 3 of"),
        (text().replace("00001.png,dog", "00001.png,dog,cat"), "outrun the header: row 3"),
        (text().replace("00001.png,dog", '00001.png,"dog'), "several lines: row 3"),
        (text().replace("00001.png,dog", "00001.png,dog cat"), "one label or several.*row 3"),
        (text("file,label,split", "{},{},train") + "00000.png,cat,test", "row 2 .* row 14"),
        (text("file,width,label", "{},32,"), "'label' has no labels"),
        (text("file;label", "{};{}, red"), "one label or several: row 2"),
        (text("file;label", "{};{}", [("0", "0,5"), ("1", "1,5"), ("2", "1")]), "several: row 2"),
        ("a,b\ngone.jpg,cat\n", "No row does"),
        (b"PK\x03\x04\x00\x00\xff\xfe\x81", "Save it as CSV"),
    ],
    ids=range(12),
)
def test_faults_are_named_with_their_rows(load, content, message):
    with pytest.raises(ValueError, match=message):
        load(content)


@pytest.mark.parametrize("column", ["Shape", 3])
def test_a_column_can_be_chosen(load, column):
    assert load(text("file,colour,shape", "{},red,{}"), label_columns=column) == dict(ROWS)


def test_images_without_a_row_are_counted(load):
    with pytest.warns(UserWarning, match="3 file.*no row of the labels"):
        assert len(load(text(rows=ROWS[:9]))) == 9


def test_a_column_gives_the_split(tmp_path):
    write_classes(tmp_path, smooth_images(12), ["photos"])
    rows = [(*row, "Test" if at < 3 else "train") for at, row in enumerate(ROWS)]
    (tmp_path / "all.csv").write_text(text("file,label,split", "{},{},{}", rows), "utf-8")
    data = kc.datasets.load(tmp_path, labels=tmp_path / "all.csv")
    assert sorted(each.name for each in data.x_test.paths) == [name for name, _ in ROWS[:3]]


def test_equal_names_are_looked_up_beside_each_table(tmp_path):
    """GTSRB has a table in each class's folder, and the same file names in all of them."""
    for number, images in enumerate(smooth_images(10).reshape(2, 5, 12, 16, 3)):
        write_classes(tmp_path, images, [f"part{number}"])
        rows = [(name, 7 + number) for name, _ in ROWS[:5]]
        (tmp_path / f"part{number}/GT.csv").write_text(text("Filename;ClassId", "{};{}", rows))
    data = kc.datasets.load(tmp_path, labels=sorted(tmp_path.glob("*/GT.csv")))
    assert data.class_names == ("7", "8")
    assert [int(each.parent.name[-1]) for each in data.x_train.paths] == data.y_train.tolist()
    (tmp_path / "above.csv").write_text(text(rows=ROWS[:5]), "utf-8")
    with pytest.raises(ValueError, match="fit several images: row 2"):
        kc.datasets.load(tmp_path, labels=tmp_path / "above.csv")
