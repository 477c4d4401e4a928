"""Writing scans as a survey file."""

import csv
import gzip
import io
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fedloc.errors import FedlocError
from fedloc.storage.files import write_atomically
from fedloc.surveys.files.fields import FORMULA_STARTS
from fedloc.surveys.files.json_lines import scan_to_dict
from fedloc.surveys.files.read import read_survey
from fedloc.surveys.files.times import SERIAL_DAYS
from fedloc.surveys.survey import Survey

_FIELDS = ("x", "y", "building", "floor", "room", "device", "timestamp")
_GZIP_LEVEL = 6


def write_survey(path: Path, survey: Survey, mode: int = 0o666) -> None:
    """Write CSV if `path` has the suffix `.csv`, or else JSON lines. Compress for `.gz`."""
    suffixes = [suffix.lower() for suffix in path.suffixes]
    text = format_csv(survey) if ".csv" in suffixes else "".join(format_json_lines(survey))
    content = gzip.compress(text.encode(), _GZIP_LEVEL) if ".gz" in suffixes else text.encode()
    write_atomically(path, content, mode)


def would_lose_scans(path: Path, survey: Survey) -> bool:
    """Return whether the file at `path` has any content other than scans of `survey`."""

    def serialize_scans(source: Survey) -> set[str]:
        return {json.dumps(scan_to_dict(scan) | {"bands": None}, sort_keys=True) for scan in source}

    if not (path.is_file() and path.stat().st_size):
        return False
    try:
        existing = read_survey(path, origin=survey.origin, require_labels=False)
    except FedlocError:
        return True
    return not serialize_scans(existing) <= serialize_scans(survey)


def format_json_lines(survey: Survey) -> Iterator[str]:
    """Yield one line for each scan. An AP's band appears once, in the first scan to detect it."""
    pending_bands = dict(survey.bands)
    for scan in replace(survey, bands={}):
        record = scan_to_dict(scan)
        if new_aps := sorted(pending_bands.keys() & scan.wifi.keys()):
            record["bands"] = {ap: pending_bands.pop(ap) for ap in new_aps}
        yield json.dumps(record) + "\n"


def format_csv(survey: Survey) -> str:
    """Return `survey` as a table in the wide form."""
    fields = [*_FIELDS, *(("latitude", "longitude", "xy_from") if survey.origin else ())]
    # Without their unit, seconds in this range would be read back as a spreadsheet's days.
    resembles_serial_days = (
        (survey.time_s >= SERIAL_DAYS[0]) & (survey.time_s <= SERIAL_DAYS[1])
    ).any()
    headings = [
        f"{field} (s)" if field == "timestamp" and resembles_serial_days else field
        for field in fields
    ]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*headings, *map(escape_formula, survey.aps)])
    for scan in survey:
        record = scan_to_dict(scan)
        writer.writerow(
            [
                *(escape_formula(record.get(field, "")) for field in fields),
                *map(scan.wifi.get, survey.aps),
            ]
        )
    return text.getvalue()


def escape_formula(value: object) -> object:
    """Prefix `value` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    is_formula = isinstance(value, str) and value.startswith(FORMULA_STARTS)
    return f"'{value}" if is_formula and not re.fullmatch(r"-\d+", str(value)) else value
