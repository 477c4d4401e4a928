"""The output of `coordinator export --target board`."""

import logging
from urllib.parse import urlsplit

from fedloc.addresses import is_loopback
from fedloc.federation.enrolment import Enrolment
from fedloc.model.metadata import ModelMetadata
from fedloc.storage.serialization import to_dict
from fedloc_export.board import BoardExport

log = logging.getLogger(__name__)


def build_board_json(export: BoardExport, metadata: ModelMetadata) -> dict[str, object]:
    return {
        **to_dict(export.requirements),
        "fits": export.requirements.compatible_board_names,
        "aps_left_out": export.dropped_ap_count,
        "units_left_out": export.dropped_unit_count,
        "expected_error_m": _get_expected_error_m(export, metadata),
    }


def format_board_summary(export: BoardExport, metadata: ModelMetadata, both_bands: bool) -> str:
    lines = [str(export.requirements)]
    if export.dropped_unit_count:
        lines.append(
            f"To fit, its last hidden layer lost {export.dropped_unit_count} of "
            f"{metadata.architecture.location_width} units, which costs a little accuracy."
        )
    if export.dropped_ap_count:
        error_m = _get_expected_error_m(export, metadata)
        error_sentence = f" Expect a mean error of {error_m:.1f} m." if error_m else ""
        lines.append(
            f"{export.dropped_ap_count} APs on 5 or 6 GHz are left out.{error_sentence} "
            "To measure it: coordinator evaluate --board"
        )
    elif not (both_bands or metadata.schema.bands.any()):
        lines.append(
            "The survey gives no frequencies. If it includes 5 GHz APs, "
            "a 2.4 GHz board will do worse than it suggests."
        )
    return "\n".join(lines)


def check_tag_enrolment(enrolment: Enrolment) -> None:
    """Warn of problems that would otherwise appear only after the board is flashed."""
    if is_loopback(urlsplit(enrolment.broker).hostname or ""):
        log.warning(
            "A board cannot reach %s. Run 'coordinator init' again with --host NAME, "
            "enrol %s again with --renew added, and export again.",
            enrolment.broker,
            enrolment.device,
        )
    if not enrolment.publish_fixes:
        log.warning(
            "%s will not publish its fixes: it was enrolled without --publish-fixes.",
            enrolment.device,
        )


def _get_expected_error_m(export: BoardExport, metadata: ModelMetadata) -> float | None:
    if export.dropped_ap_count:
        return metadata.trained_on.expected_board_error_m
    return metadata.trained_on.expected_error_m
