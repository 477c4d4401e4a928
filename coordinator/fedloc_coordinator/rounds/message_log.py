"""The records of the message log: each message's size and rejection, and each round's outcome."""

from dataclasses import dataclass
from typing import Annotated, Literal

from fedloc.storage.serialization import Key

EntryKind = Literal["update", "report", "presence", "snapshot", "forgery"]
Outcome = Literal["published", "rejected", "no quorum", "quiet"]


@dataclass(frozen=True)
class MessageLogEntry:
    """One message from a device, or a chunk sent to it."""

    round: Annotated[int, Key("round")]
    device: Annotated[str, Key("device")]
    kind: Annotated[EntryKind, Key("kind")]
    bits: Annotated[int, Key("bits")]
    budget_bits: Annotated[int, Key("budget_bits")] = 0
    rejection: Annotated[str, Key("refusal")] = ""


@dataclass(frozen=True, kw_only=True)
class RoundSummary:
    round: Annotated[int, Key("round")]
    outcome: Annotated[Outcome, Key("outcome")]
    reason: Annotated[str, Key("reason")] = ""
    model_version: Annotated[int, Key("model_version")]
    invited: Annotated[int, Key("invited")]
    updates: Annotated[int, Key("updates")]
    uplink_bits: Annotated[int, Key("uplink_bits")]
    """Updates and score reports."""
    uplink_bits_max_update: Annotated[int, Key("uplink_bits_max_update")]
    downlink_bits: Annotated[int, Key("downlink_bits")]
    downlink_budget_bits: Annotated[int, Key("downlink_budget_bits")]
    held_out_error_m: Annotated[float | None, Key("held_out_error_m")] = None
    held_out_success_rate: Annotated[float | None, Key("held_out_success_rate")] = None
    aps: Annotated[int, Key("aps")]
    grid_cells: Annotated[int, Key("places")]
    aps_added: Annotated[tuple[str, ...], Key("aps_added")] = ()
    aps_retired: Annotated[tuple[str, ...], Key("aps_retired")] = ()
    aps_missing: Annotated[tuple[str, ...], Key("aps_silenced")] = ()
    aps_moved: Annotated[tuple[str, ...], Key("aps_moved")] = ()

    def __str__(self) -> str:
        reason = f" ({self.reason})" if self.reason else ""
        line = (
            f"Round {self.round}: {self.outcome}{reason}, "
            f"version {self.model_version}, {self.updates} of {self.invited} updates, "
            f"{self.uplink_bits:,} bits up, {self.downlink_bits:,} down"
        )
        if self.held_out_error_m is not None:
            line += f", held-out error {self.held_out_error_m:.2f} m"
        return line
