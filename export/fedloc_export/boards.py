"""Board profiles, and whether a model fits them."""

from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Annotated

from fedloc.errors import FedlocError
from fedloc.storage.serialization import Key

if TYPE_CHECKING:
    from fedloc.model.model import Model

BAND_2_4_GHZ = 2
"""Bands are numbered by their frequency in whole GHz. An unknown band is 0."""


def list_other_band_aps(model: "Model") -> list[str]:
    """Return the names of the APs that are known to be on 5 or 6 GHz."""
    schema = model.metadata.schema
    return list(compress(schema.names, schema.bands[schema.column_ap_indexes] > BAND_2_4_GHZ))


def drop_other_band_aps(model: "Model") -> "Model":
    """Return `model` without its APs on 5 or 6 GHz. Raises FedlocError if no AP would remain."""
    from fedloc.model.schema_delta import SchemaDelta, apply_delta

    if (model.metadata.schema.bands > BAND_2_4_GHZ).all():
        raise FedlocError(
            "The model has no AP on 2.4 GHz, the only band that an ESP32 or a Pico W receives. "
            "Survey that band too, or export with --both-bands for a board that receives 5 GHz."
        )
    return apply_delta(model, SchemaDelta(retired=tuple(list_other_band_aps(model))))


@dataclass(frozen=True)
class Board:
    """The estimated memory available to fedloc: the total less TFLite Micro and the WiFi stack."""

    name: str
    flash_bytes: int
    ram_bytes: int
    slot_bytes: int
    """The maximum size of a model.bin that a tag can download. A tag has two such slots."""


BOARDS = {
    board.name: board
    for board in (
        Board("esp32", 716_000, 100_000, 716_800),  # half of the default 1.44 MB data partition
        Board("pico-w", 716_000, 140_000, 716_800),  # the same, of 2 MB and 264 kB
        Board("cortex-m4", 220_000, 48_000, 102_400),  # of 256 and 64 kB; WiFi on another chip
    )
}
DEFAULT_BOARD = BOARDS["esp32"]
"""The board that a model is narrowed for if none is specified, as in a fleet."""


@dataclass(frozen=True)
class BoardRequirements:
    flash_bytes: Annotated[int, Key("flash_bytes")]
    """The size of the model, its tables and fedloc.c."""
    arena_bytes: Annotated[int, Key("arena_bytes")]
    multiply_adds: Annotated[int, Key("multiply_adds")]
    """The number of multiply-add operations for one fix."""

    def fits(self, board: Board) -> bool:
        return self.flash_bytes <= board.flash_bytes and self.arena_bytes <= board.ram_bytes

    @property
    def compatible_board_names(self) -> list[str]:
        """The names of the boards that the model fits."""
        return [name for name, board in BOARDS.items() if self.fits(board)]

    def check_fits(self, board: Board) -> None:
        """Raise FedlocError if the model does not fit `board`."""
        if not self.fits(board):
            raise FedlocError(
                f"The model does not fit {board.name}, which has "
                f"{board.flash_bytes / 1000:.0f} kB of flash and "
                f"{board.ram_bytes / 1000:.0f} kB of RAM free. {self} A model from "
                f"'coordinator train --flash-kb {board.flash_bytes // 1000}' would fit."
            )

    def __str__(self) -> str:
        return (
            f"It takes {self.flash_bytes / 1000:.1f} kB of flash, "
            f"{self.arena_bytes / 1000:.1f} kB of arena and "
            f"{self.multiply_adds:,} multiply-adds a fix, and fits: "
            f"{', '.join(self.compatible_board_names) or 'no board listed'}."
        )
