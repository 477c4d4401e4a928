import errno

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedloc.errors import FedlocError
from fedloc_export.flatbuffer import serialize_graph
from fedloc_export.model_file import build_fix_graph, read_model, serialize_model, write_model


@pytest.fixture(scope="module")
def content(model):
    return serialize_model(model)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tflite"


def test_round_trip_is_exact(model, files):
    loaded = read_model(files / "model.tflite")
    assert loaded.metadata == model.metadata
    assert loaded.digest == model.digest


@pytest.mark.parametrize(
    ("build_content", "message"),
    [
        (lambda model: b"x,y,floor\n", "not a TFLite model"),
        (lambda model: serialize_graph(build_fix_graph(model).graph, {}), "not a fedloc model"),
        (lambda model: serialize_model(model.with_metadata(format=9)), "Upgrade fedloc"),
    ],
    ids=["csv", "foreign model", "newer format"],
)
def test_unsupported_file_is_rejected(path, model, build_content, message):
    path.write_bytes(build_content(model))
    with pytest.raises(FedlocError, match=message):
        read_model(path)


@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255), st.booleans())
def test_corrupt_file_is_rejected(path, content, fraction, xor_mask, is_truncated):
    offset = int(fraction**4 * len(content))  # mostly in the tables at the start
    suffix = b"" if is_truncated else bytes([content[offset] ^ xor_mask]) + content[offset + 1 :]
    path.write_bytes(content[:offset] + suffix)
    with pytest.raises(FedlocError):
        read_model(path)


@pytest.mark.parametrize("word", [0x7FFF_FFFF, 0x8000_0000, 0xFFFF_FFFF], ids=hex)
def test_out_of_range_offset_is_rejected(path, content, word):
    for offset in range(0, 512, 4):
        corrupt = content[:offset] + word.to_bytes(4, "little") + content[offset + 4 :]
        path.write_bytes(corrupt)
        with pytest.raises(FedlocError, match=r"cut short or corrupt|not a (TFLite|fedloc) model"):
            read_model(path)


@pytest.mark.parametrize("error_type", [TypeError, ValueError, IndexError])
@pytest.mark.parametrize("function_name", ["_locate_vector", "parse_metadata"])
def test_bug_is_not_reported_as_corruption(files, monkeypatch, function_name, error_type):
    def raise_error(*_):
        raise error_type

    monkeypatch.setattr(f"fedloc_export.metadata_file.{function_name}", raise_error)
    with pytest.raises(error_type):
        read_model(files / "model.tflite")


def test_failed_write_preserves_old_file(path, model, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(FedlocError, match="No space left"):
        write_model(path, model)
    assert [child.read_bytes() for child in path.parent.iterdir()] == [b"old"]
