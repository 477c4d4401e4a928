"""Two slots of simulated NOR flash, in memory or in a file that survives a restart."""

import math
from pathlib import Path

import numpy as np

from fedloc.errors import FedlocError
from fedloc.storage.files import write_atomically
from fedloc_firmware.c_library import allocate_aligned_bytes

SECTOR_BYTES = 4096
SLOT_COUNT = 2
ERASED_BYTE = 0xFF


class Flash:
    """Each slot has one sector for the manifest, and space for a model of `max_model_bytes`."""

    def __init__(self, max_model_bytes: int, path: Path | None = None) -> None:
        self.slot_bytes = (1 + math.ceil(max_model_bytes / SECTOR_BYTES)) * SECTOR_BYTES
        total_bytes = SLOT_COUNT * self.slot_bytes
        if path is None:
            self.slots = allocate_aligned_bytes(total_bytes).reshape(SLOT_COUNT, -1)
            self.slots[:] = ERASED_BYTE
            return
        write_atomically(path, bytes([ERASED_BYTE]) * total_bytes, replace=False)
        if not path.is_file() or path.stat().st_size != total_bytes:
            raise FedlocError(
                f"{path} is not this board's flash, which is a file of {total_bytes:,} bytes. "
                "Name a new file."
            )
        try:
            self.slots = np.memmap(path, np.uint8, "r+", shape=(SLOT_COUNT, self.slot_bytes))
        except OSError as error:
            raise FedlocError(f"Cannot use {path}: {error.strerror}. Name a new file.") from error

    def erase_sector(self, slot: int, offset: int) -> None:
        self.slots[slot, offset : offset + SECTOR_BYTES] = ERASED_BYTE

    def write_bytes(self, slot: int, offset: int, content: bytes) -> None:
        """Program `content` at `offset`. As in NOR flash, a write can only clear bits."""
        self.slots[slot, offset : offset + len(content)] &= np.frombuffer(content, np.uint8)
