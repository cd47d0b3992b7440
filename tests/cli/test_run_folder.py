from pathlib import Path

import pytest

from keras_capsules import distribute
from keras_capsules._common.files import replacing
from keras_capsules.cli._run_folder import run_folder

SETTINGS = {"data_checksum": "0", "batch_size": 64}
OTHER = {**SETTINGS, "batch_size": 32}
STATE = "backup/0/state.npz"


@pytest.fixture
def unfinished(tmp_path, monkeypatch):
    def stop_after_an_epoch():
        with run_folder(None, SETTINGS, overwrite=False) as folder:
            (folder / STATE).parent.mkdir()
            (folder / STATE).write_text("an epoch")
            raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        stop_after_an_epoch()
    return Path("runs/1")


def test_only_the_same_settings_find_an_unfinished_run(unfinished, capsys):
    with run_folder(None, OTHER, overwrite=False) as folder:
        assert folder == Path("runs/2")
    assert "Not resuming 'runs/1', which has batch size 64, not 32" in capsys.readouterr().out
    with run_folder(None, SETTINGS, overwrite=False) as folder:
        assert (folder, (folder / STATE).read_text()) == (unfinished, "an epoch")
    assert list(unfinished.iterdir()) == []


def test_an_unfinished_run_is_replaced_only_when_asked(unfinished):
    with pytest.raises(FileExistsError, match="batch size 64, not 32"):
        run_folder(unfinished, OTHER, overwrite=False).__enter__()
    assert (unfinished / STATE).exists()
    with run_folder(unfinished, OTHER, overwrite=True):
        assert not (unfinished / STATE).exists()


def test_two_runs_never_share_a_folder(unfinished):
    with run_folder(None, SETTINGS, overwrite=False):
        with run_folder(None, SETTINGS, overwrite=False) as second:
            assert second == Path("runs/2")
        with pytest.raises(OSError, match="Another run is writing"):
            run_folder(unfinished, SETTINGS, overwrite=True).__enter__()
        assert (unfinished / STATE).exists()


@pytest.mark.parametrize(
    ("name", "overwrite", "message"),
    [("model.keras", False, "already holds"), ("backup/notes.txt", True, "not a run's backup")],
)
def test_other_files_are_left_as_they_were(tmp_path, name, overwrite, message):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(FileExistsError, match=message):
        run_folder(tmp_path, SETTINGS, overwrite=overwrite).__enter__()
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("url", ["gs://bucket/run", Path("s3://bucket/run")])
@pytest.mark.parametrize(
    "use",
    [
        lambda url: run_folder(Path(url), SETTINGS, overwrite=False).__enter__(),
        lambda url: distribute.output_folder(distribute.get_strategy(), url),
        distribute.Backup,
        lambda url: replacing(url).__enter__(),
    ],
)
def test_a_bucket_does_not_become_a_local_folder(url, use, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="Mount the bucket"):
        use(url)
    assert list(tmp_path.iterdir()) == []
