import numpy as np
import pytest

import keras_capsules as kc
from keras_capsules.datasets._signals.table import read_series

VALUES = [[1.5, -2.0], [0.25, 3000.0], [-0.5, 4.0]]
CLEAN = "ax,ay\n1.5,-2\n0.25,3e3\n-.5,4\n"


def read(text, tmp_path, columns=None, encoding="utf-8"):
    (tmp_path / "a.csv").write_text(text, encoding)
    return read_series(tmp_path / "a.csv", columns)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "   "),
        CLEAN.replace("\n", ",\r\n\r\n"),
        "Walk of subject 3\nrate,50\n\n" + CLEAN,
        "# " + CLEAN + "# end of log\n",
        CLEAN.replace("ay\n", "ay\ng,g\n"),
        "Time (s),ax,ay,label\n0,1.5,-2,walk\n0.1,0.25,3e3,walk\n0.2,-.5,4,walk\n",
        "ax,ay,Remarks\n1.5,-2,\n0.25,3e3,door opens\n-.5,4,\n",
        ",ax,ay\n0,1.5,-2\n1,0.25,3e3\n2,-.5,4\n",
        "date;ax;ay\n2026-01-01 10:00;1.5;-2\n2026-01-01 10:01;0.25;3e3\n2026-01-01 10:02;-.5;4",
    ],
)
def test_files_as_people_save_them(text, tmp_path):
    series = read(text, tmp_path)
    assert (series.values.tolist(), series.channel_names) == (VALUES, ("ax", "ay"))


@pytest.mark.parametrize("header", ["", "0,1\n"])
def test_columns_without_names(header, tmp_path):
    text = CLEAN.replace("ax,ay\n", header)
    assert read(text, tmp_path, encoding="utf-16").values.tolist() == VALUES
    assert read("1.5\n2\n", tmp_path).values.tolist() == [[1.5], [2]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.25", "", r"missing value in the column 'ax': row 3"),
        ("1.5,-2", "NaN,NaN", r"missing value in the column 'ax': row 2"),
        ("1.5,-2", "1.5", r"the 2 cells of the others: row 2"),
        ("3e3", "3,1", r"the 2 cells of the others: row 3"),
        ("3e3", "3 g", r"no plain number in the column 'ay': row 3"),
        ("1.5,-2", "error,-2", r"row 2"),
        ("3e3", '"3,000"', r"ambiguous whether the comma in '3,000'"),
        ("0.25", "#DIV/0!", r"no plain number in the column 'ax': row 3"),
        (CLEAN, "a,b,1\n1,2,3\n", r"no plain number in column 1: row 1"),
        (CLEAN, "Wert\n1,5\n2,25\n", "one column with decimal commas"),
        (CLEAN, "", "an empty file"),
    ],
)
def test_faults_are_named_with_their_rows(old, new, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(CLEAN.replace(old, new), tmp_path)


def test_a_folder_of_several_lengths_and_orders_of_columns(tmp_path):
    for name in ("walk", "run"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.csv").write_text(CLEAN)
        (tmp_path / name / "2.CSV").write_text("AY,A_X\n-2,1.5\n3e3,0.25\n")
    data = kc.datasets.load_signals(tmp_path)
    assert (data.class_names, data.channel_names) == (("run", "walk"), ("ax", "ay"))
    assert data.mask_zero
    found = sorted(np.concatenate([data.x_train, data.x_test]).tolist())
    assert found == [VALUES] * 2 + [[*VALUES[:2], [0, 0]]] * 2
    assert kc.datasets.load_signals(tmp_path, columns="ay").input_shape == (3, 1)
    (tmp_path / "run/3.csv").write_text(CLEAN.replace("ay", "az"))
    with pytest.raises(ValueError, match=r"3.csv' has the channels \['ax', 'az'\]"):
        kc.datasets.load_signals(tmp_path)


def test_arrays(rng, tmp_path):
    path, x, y = tmp_path / "a.npz", rng.standard_normal((10, 8, 2)), [3, 10] * 5
    np.savez(path, x=x, y=y)
    assert not kc.datasets.load_signals(path).mask_zero
    with pytest.raises(ValueError, match="--task signal"):
        kc.datasets.load(path)
    x[0, 5:] = np.nan
    np.savez(path, x_train=x, y_train=y, x_test=x, y_test=y, channel_names=["a", "b"])
    data = kc.datasets.load_signals(path)
    assert (data.class_names, data.channel_names, data.mask_zero) == (("3", "10"), ("a", "b"), True)
    np.testing.assert_allclose(data.x_train, np.nan_to_num(x), atol=1e-6)
    np.savez(path, x=x[1:].swapaxes(1, 2), y=y[1:])
    with pytest.warns(UserWarning, match="8 channels and just 2 steps"):
        kc.datasets.load_signals(path)
    x[4, 2, 1] = np.nan
    np.savez(path, x=x, y=y)
    with pytest.raises(ValueError, match="nan in sample 4, step 2, channel 1"):
        kc.datasets.load_signals(path)
