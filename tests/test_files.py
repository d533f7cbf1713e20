import os

import pytest

from onnxlab import OptionError
from onnxlab.files import typed_path, write_report
from onnxlab.views.naming import without_folders


def test_a_report_that_fails_part_way_leaves_the_old_one(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    write_report(page := tmp_path / "report.html", "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OptionError, match="No space left"):
        write_report(page, "new")
    assert list(tmp_path.iterdir()) == [page] and page.read_text() == "old"


@pytest.mark.parametrize(
    ("name", "content"), [("m.onnx", b"\x08\n"), ("m.html", b"\x08\n"), ("m.onnxtxt", b"<ir")]
)
def test_a_report_replaces_no_model(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(OptionError, match="is no report"):
        write_report(tmp_path / name, "<!DOCTYPE html>")
    assert (tmp_path / name).read_bytes() == content


def test_a_typed_path_loses_its_spaces_and_is_no_folder(tmp_path):
    assert typed_path(f" {tmp_path}/name.onnx ") == tmp_path / "name.onnx"
    for folder in (tmp_path, f"{tmp_path}/out/"):
        with pytest.raises(OptionError, match="folder"):
            typed_path(folder)


def test_a_message_loses_its_folders_and_keeps_its_tensors(tmp_path, monkeypatch):
    (folder := tmp_path / "my models").mkdir()
    message = f"Cannot load {folder / 'a.onnx'}: /encoder/layer.0/Add is missing."
    monkeypatch.chdir(tmp_path)
    assert without_folders(message) == "Cannot load my models/a.onnx: /encoder/layer.0/Add is missing."
    monkeypatch.chdir(os.path.dirname(os.__file__))
    assert without_folders(message).startswith("Cannot load …/a.onnx:")
