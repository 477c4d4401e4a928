"""Verifying a model file's checksum, and reading its metadata.

This module is on the path of a cold `edge-client locate`. It reads with `flatbuffers.table`,
because importing the generated `tflite` bindings takes about as long as importing NumPy.
"""

import struct
import zlib
from pathlib import Path

from flatbuffers.number_types import SOffsetTFlags, Uint32Flags, UOffsetTFlags
from flatbuffers.table import Table

from fedloc.errors import FedlocError, InvalidDataError
from fedloc.model.conversion import ParsedMetadata, parse_metadata
from fedloc.model.metadata import MAX_MODEL_BYTES, ModelMetadata
from fedloc.storage.files import read_file

METADATA_ENTRY = "fedloc"
CHECKSUM_ENTRY = "fedloc_crc32"
CHECKSUM_BYTES = 4

_MAX_ENTRY_COUNT = 64
_OFFSET_BYTES = 4
# The vtable slots of fields in TFLite's schema.fbs: 4 + 2 * the field's index.
_MODEL_BUFFERS_SLOT = 12
_MODEL_METADATA_SLOT = 16
_METADATA_NAME_SLOT = 4
_METADATA_BUFFER_SLOT = 6
_BUFFER_DATA_SLOT = 4


def read_metadata(path: Path) -> tuple[ModelMetadata, bytes]:
    """Return a model file's metadata, converted to the current format, and the file's content."""
    metadata, content = read_model_file(path)
    return metadata.current, content


def read_model_file(path: Path) -> tuple[ParsedMetadata, bytes]:
    """Return a model file's parsed metadata and its content.

    Raises FedlocError if the file is corrupt or is not a fedloc model. The checksum is verified
    here because an interpreter trusts a file's offsets, and would crash on a corrupt one.
    """
    content = read_file(path, "model", MAX_MODEL_BYTES)
    remedy = "Use a file written by 'coordinator train' or 'coordinator serve'."
    if content[4:8] != b"TFL3":
        raise FedlocError(f"{path} is not a TFLite model. {remedy}")
    try:
        entries = _locate_metadata_entries(content)
        if METADATA_ENTRY not in entries:
            raise FedlocError(f"{path} is a TFLite model, but not a fedloc model. {remedy}")
        checksum_span = entries.get(CHECKSUM_ENTRY)
        if not checksum_span or content[checksum_span] != _compute_checksum(content, checksum_span):
            raise InvalidDataError(f"the entry {CHECKSUM_ENTRY} is missing or does not match")
    except InvalidDataError as error:
        raise FedlocError(f"The model {path} is cut short or corrupt. Copy it again.") from error
    try:
        return parse_metadata(content[entries[METADATA_ENTRY]]), content
    except InvalidDataError as error:
        raise FedlocError(f"The model {path} has invalid metadata: {error}. {remedy}") from error


def insert_checksum(content: bytes) -> bytes:
    """Return a newly serialized file with its `CHECKSUM_ENTRY` placeholder filled in."""
    span = _locate_metadata_entries(content)[CHECKSUM_ENTRY]
    return content[: span.start] + _compute_checksum(content, span) + content[span.stop :]


def _compute_checksum(content: bytes, excluded_span: slice) -> bytes:
    view = memoryview(content)
    checksum = zlib.crc32(view[: excluded_span.start])
    checksum = zlib.crc32(view[excluded_span.stop :], checksum)
    return checksum.to_bytes(CHECKSUM_BYTES, "little")


def _locate_metadata_entries(content: bytes) -> dict[str, slice]:
    """Return the span of each metadata entry in `content`, by name. Raises InvalidDataError."""
    entries = {}
    try:
        model = _open_table(content, 0)
        buffer_pointers = _locate_vector(model, _MODEL_BUFFERS_SLOT, _OFFSET_BYTES)
        entry_pointers = _locate_vector(model, _MODEL_METADATA_SLOT, _OFFSET_BYTES)
        for pointer in entry_pointers[:_MAX_ENTRY_COUNT]:
            entry = _open_table(content, pointer)
            buffer_index = entry.GetSlot(_METADATA_BUFFER_SLOT, 0, Uint32Flags)
            if buffer_index >= len(buffer_pointers):
                raise InvalidDataError(
                    f"buffer index is {buffer_index}, expected less than {len(buffer_pointers)}"
                )
            buffer = _open_table(content, buffer_pointers[buffer_index])
            name_span = _locate_vector(entry, _METADATA_NAME_SLOT)
            data_span = _locate_vector(buffer, _BUFFER_DATA_SLOT)
            name = content[name_span.start : name_span.stop].decode()
            entries[name] = slice(data_span.start, data_span.stop)
    except (struct.error, UnicodeDecodeError) as error:
        raise InvalidDataError(f"cannot read the metadata table: {error}") from error
    return entries


# `Table` raises TypeError for a position outside the range of uint32, which could not be told from
# a bug. The two functions below reject such positions first.


def _open_table(content: bytes, pointer: int) -> Table:
    """Return the table that the offset stored at the position `pointer` refers to."""
    file = Table(content, 0)
    position = pointer + file.Get(UOffsetTFlags, pointer)
    if position >= len(content) or file.Get(SOffsetTFlags, position) > position:
        raise InvalidDataError(f"the table at byte {position} or its vtable is outside the file")
    return Table(content, position)


def _locate_vector(table: Table, slot: int, item_bytes: int = 1) -> range:
    """Return the position of each item of a vector field. An absent field is an empty vector."""
    field_offset = table.Offset(slot)
    if not field_offset:
        return range(0)
    start = table.Vector(field_offset)
    stop = start + item_bytes * table.VectorLen(field_offset)
    if stop > len(table.Bytes):
        raise InvalidDataError(f"a vector ends at byte {stop} of {len(table.Bytes)}")
    return range(start, stop, item_bytes)
