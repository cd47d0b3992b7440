import numpy as np
import pytest

import keras_capsules as kc
from keras_capsules.datasets._signals.load import Layout, read_signals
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
        "# " + CLEAN.replace(",", " "),
        "t_ms,ax,ay\n(ms),g,m/s2\n0,1.5,-2\n,,\n1,0.25,3e3\n2,-.5,4\n",
        "epoch (ms),ax,ay,activity_id\n0,1.5,-2,1\n1,0.25,3e3,1\n2,-.5,4,1\n",
        "Gain,1\nOffset,0,0\n" + CLEAN,
        "user,state,ax,ay\nann,ok,1.5,-2\nann,ok,0.25,3e3\nann,low,-.5,4\n",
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
        (CLEAN, "1,5\n0,05\n", "one column with decimal commas"),
        ("0.25,3e3", ",", "are empty, and may be missing steps: row 3"),
        (CLEAN, 'ax\n1\n""\n2\n3\n', "may be missing steps: row 3"),
        (CLEAN, "1\n2\n\n3\n", "may be missing steps: row 3"),
        (CLEAN, "a\tb\n937\t2\n1,075\t3\n", "ambiguous whether the comma in '1,075'"),
        (CLEAN, "a;b\n937;2\n1.075;3\n", "ambiguous whether the point in '1.075'"),
        (CLEAN, "t,a,b\n0,1,2\n1,3,4\nMean,2,3\n", "seem to sum up the steps: row 4"),
        (CLEAN, "t,a,b\n0,1,2\n1,3,4\n\n,4,6\n", "seem to sum up the steps: row 5"),
        (CLEAN, "a\0b\n1\n", "`path` must be a CSV file"),
        (CLEAN, "", "an empty file"),
    ],
)
def test_faults_are_named_with_their_rows(old, new, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(CLEAN.replace(old, new), tmp_path)


@pytest.mark.parametrize(
    ("text", "values", "message"),
    [
        ("0\n0.5\n", [[0], [0.5]], "begins with 0, which is read as a step"),
        ("0,1\n7,-8\n", [[0, 1], [7, -8]], "begins with 0,1"),
        ("410,435\n0.5,2\n", [[410, 435], [0.5, 2]], "begins with 410,435"),
        ("1,5\n2,25\n", [[1, 5], [2, 25]], "is read as two columns"),
    ],
)
def test_a_guess_is_named(text, values, message, tmp_path):
    with pytest.warns(UserWarning, match=message):
        assert read(text, tmp_path).values.tolist() == values


@pytest.mark.parametrize(
    ("channel", "message"),
    [(np.arange(8), "as if it were a time"), (np.arange(10)[:, None] % 2, "as if it were a label")],
)
def test_a_channel_that_gives_the_class_away(channel, message, rng, tmp_path):
    x = rng.standard_normal((10, 8, 3))
    x[..., 2] = channel
    np.savez(tmp_path / "a.npz", x=x, y=np.arange(10) % 2)
    with pytest.warns(UserWarning, match=f"channel 3 .*{message}"):
        kc.datasets.load_signals(tmp_path / "a.npz")


@pytest.mark.parametrize("heading", ["T", "T(°C)", "t [K]", "t1", "%", "[V]", "давление"])
def test_channels_that_are_no_times(heading, tmp_path):
    assert read(CLEAN.replace("ax", heading), tmp_path).channel_names == (heading, "ay")


def test_a_row_for_each_channel_is_named(rng, tmp_path):
    for number in range(4):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        np.savetxt(folder / f"{number}.csv", rng.random((3, 12)))
    with pytest.warns(UserWarning, match="12 channels and just 3 step"):
        kc.datasets.load_signals(tmp_path)
    assert kc.datasets.load_signals(tmp_path, columns=2).input_shape == (3, 1)


def test_padding_is_told_from_values(rng, tmp_path):
    path, x, y = tmp_path / "a.npz", rng.standard_normal((10, 8, 1)), np.arange(10) % 2
    x[0, -1] = 0
    np.savez(path, x=x, y=y)
    assert not kc.datasets.load_signals(path).mask_zero
    x[1, 5:] = 0
    np.savez(path, x=x, y=y)
    assert kc.datasets.load_signals(path).mask_zero
    # A model of one length takes the zeros as values.
    np.testing.assert_allclose(read_signals(path, None, Layout(8, 1)).splits["train"][0], x, 1e-6)
    x[:, 1:4], x[1, 5:] = 0, np.nan
    np.savez(path, x=x, y=y)
    with pytest.warns(UserWarning, match="40% of their steps"):
        assert kc.datasets.load_signals(path).mask_zero
    x[2] = np.nan
    np.savez(path, x=x, y=y)
    with pytest.raises(ValueError, match="nan in sample 2, step 0"):
        kc.datasets.load_signals(path)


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
    np.savez(path, x_train=x, y_train=y, x_test=x, y_test=y, channel_names=[b"a", b"b"])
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
