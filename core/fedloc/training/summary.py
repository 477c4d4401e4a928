"""The result of central training, as text and as JSON."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from fedloc.model.decoding import locate_outlines
from fedloc.model.metrics import Scores
from fedloc.model.model import Model
from fedloc.storage.serialization import to_dict
from fedloc.terminal import to_printable
from fedloc.training.estimate import Evidence, RoomScanCount, compute_confidence_interval

_MAX_LISTED_ROOMS = 10


@dataclass(frozen=True)
class TrainingResult:
    model: Model
    estimate: Scores | None
    """Measured on scans held out of training. Scores without enough evidence are None."""
    has_whole_blocks: bool
    """See `Holdout`."""
    evidence: Evidence
    recommended_room_scans: int
    sparse_rooms: tuple[RoomScanCount, ...]
    """The rooms with fewer than `recommended_room_scans` scans, fewest first."""

    def as_dict(self) -> dict[str, object]:
        metadata = self.model.metadata
        estimate = to_dict(self.estimate) if self.estimate else None
        return {
            "site_id": metadata.site_id,
            "aps": len(metadata.schema.aps),
            "places": len(metadata.schema.grid_cells),
            "cell_m": metadata.schema.cell_m,
            "weights": len(self.model.weights),
            "expected": estimate,
            "held_out": estimate,
            "whole_points": self.has_whole_blocks,
            "recommended_room_scans": self.recommended_room_scans,
            "rooms_needing_scans": [to_dict(room) for room in self.sparse_rooms],
        }

    def __str__(self) -> str:
        schema = self.model.metadata.schema
        weight_count = len(self.model.weights)
        areas = (
            f"{len(schema.grid_cells)} grid cells"
            if schema.grid_cells
            else f"{len(schema.rooms)} rooms"
        )
        return f"{len(schema.aps)} APs, {areas}, {weight_count:,} weights.\n{self.expectation}"

    @property
    def expectation(self) -> str:
        """One line for the user: `estimate`, and how to improve the survey."""
        sentences = (
            self._format_estimate(),
            self._format_point_advice(),
            self._format_room_advice(),
            self._format_outline_advice(),
        )
        return to_printable(" ".join(filter(None, sentences)))

    def _format_estimate(self) -> str:
        figures = self._format_figures(self.estimate) if self.estimate else []
        if not self.estimate or not figures:
            return "The survey is too small to estimate the accuracy."
        basis = (
            "of walks or points that it had not trained on"
            if self.has_whole_blocks
            else "held out from the training points, so it is optimistic"
        )
        return (
            f"Expect {' and '.join(figures)}. "
            f"That is from {self.estimate.scan_count:,} scans {basis}. "
            "Other devices and later days tend to do somewhat worse."
        )

    def _format_figures(self, scores: Scores) -> list[str]:
        figures = []
        if scores.mde_3d is not None:
            figures.append(f"a mean error of {scores.mde_3d:.1f} m")
        if scores.floor_accuracy is not None and len(self.model.metadata.schema.floors) > 1:
            interval = _format_interval(scores.floor_accuracy, self.evidence.floor)
            figures.append(f"the right floor in {interval} of scans")
        if scores.room_accuracy is not None:
            interval = _format_interval(scores.room_accuracy, self.evidence.room)
            figures.append(f"the right room in {interval} of scans")
        return figures

    def _format_point_advice(self) -> str:
        schema = self.model.metadata.schema
        if schema.grid_cells and not self.evidence.distance:
            return "To measure the error in metres, survey more points or walks."
        if not schema.grid_cells and len(schema.rooms) == 1:
            return "It has only one room. Survey the others."
        return ""

    def _format_room_advice(self) -> str:
        if not self.sparse_rooms:
            return ""
        name_counts = Counter(room.name.lower() for room in self.model.metadata.schema.rooms)
        descriptions = [
            _format_room(room, include_floor=name_counts[room.room.lower()] > 1)
            for room in self.sparse_rooms
        ]
        return (
            f"These rooms need more scans, about {self.recommended_room_scans} each: "
            f"{_join_rooms(descriptions)}."
        )

    def _format_outline_advice(self) -> str:
        metadata = self.model.metadata
        outlined = {outline.name.lower() for outline in locate_outlines(metadata)}
        names = [
            room.name
            for room in metadata.schema.rooms
            if not room.has_coordinates and room.name.lower() not in outlined
        ]
        if not metadata.schema.grid_cells or not names:
            return ""
        return (
            "Points with coordinates can hide the rooms that were surveyed without them: "
            f"{_join_rooms(names)}. Outline those in the site file, under the same names."
        )


def _format_interval(rate: float, sample_size: float) -> str:
    lower, upper = compute_confidence_interval(rate, sample_size)
    return f"{math.floor(100 * lower)}% to {math.ceil(100 * upper)}%"


def _format_room(room: RoomScanCount, *, include_floor: bool) -> str:
    labels = {"building": room.building, "floor": room.floor} if include_floor else {}
    details = [f"{kind} {label}" for kind, label in labels.items() if label]
    return f"{room.room} ({', '.join([*details, f'has {room.scan_count}'])})"


def _join_rooms(descriptions: Sequence[str]) -> str:
    text = ", ".join(descriptions[:_MAX_LISTED_ROOMS])
    omitted_count = len(descriptions) - _MAX_LISTED_ROOMS
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
