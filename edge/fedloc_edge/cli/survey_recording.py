"""`edge-client survey add`."""

import json
import math
from pathlib import Path

import click

from fedloc.cli.options import json_option
from fedloc.errors import FedlocError, InvalidDataError
from fedloc_edge.cli.options import source_options, state_option


@click.command()
@state_option
@click.option("--x", default="", help="Metres, in the site's frame.")
@click.option("--y", default="")
@click.option("--floor", default="")
@click.option("--building", default="")
@click.option("--room", default="", help="Enough by itself, without x and y.")
@click.option(
    "--walk", metavar='"X,Y X,Y ..."', help="Walk these waypoints, pressing Enter at each."
)
@click.option(
    "--fixed", is_flag=True, help="The device stays here: 'run' labels its scans from now on."
)
@click.option(
    "--count", type=click.IntRange(1, 1000), help="Stop after this many scans.  [default: 10]"
)
@click.option("--seconds", type=click.FloatRange(0.1, 3600), help="Stop after this long.")
@click.option("--name", default="", help="A name for 'survey list'.")
@source_options
@json_option
def add(
    state: Path,
    walk: str | None,
    fixed: bool,
    count: int | None,
    seconds: float | None,
    name: str,
    replay: Path | None,
    columns: dict[str, str],
    scanner: str,
    interface: str | None,
    as_json: bool,
    **fields: str,
) -> None:
    """Survey at a point, in a room, along a walk, or at a fixed position.

    A walk with --count, --seconds or --from is taken to be at an even pace, and needs no Enter.
    """
    from fedloc.surveys.files.fields import parse_scan
    from fedloc_edge.scanning.source import ScanSource
    from fedloc_edge.storage.state_directory import StateDirectory
    from fedloc_edge.surveying import live as surveying
    from fedloc_edge.surveying.quarantine import check_survey_labels

    try:
        reference_point = parse_scan(fields, {})
        waypoints = surveying.parse_waypoints(walk) if walk else []
    except InvalidDataError as error:
        raise FedlocError(f"Cannot survey there: {error}.") from error
    has_coordinates = not math.isnan(reference_point.x)
    if (walk and (has_coordinates or fixed)) or not (
        walk or has_coordinates or reference_point.room
    ):
        raise click.UsageError(
            "Say where: --x and --y, or --room; or else --walk, without --x or --fixed."
        )
    state_directory = StateDirectory(state)
    store = state_directory.store
    surveying.require_floor(
        reference_point, has_coordinates or bool(walk), state_directory.model_path
    )
    name = name or ("walk" if walk else surveying.format_labels(reference_point))
    if fixed:
        survey_id = store.add_survey(name, "fixed", reference_point)[0]
    elif walk:
        survey_id = surveying.record_walk(
            store,
            ScanSource(replay, scanner, interface, columns, state),
            name,
            reference_point,
            waypoints,
            count,
            seconds,
        )
    else:
        survey_id = surveying.record_point(
            store,
            ScanSource(replay, scanner, interface, columns, state),
            name,
            reference_point,
            count or (None if seconds else 10),
            seconds,
        )
    check_survey_labels(state_directory, survey_id)
    info = store.find_survey(str(survey_id))
    summary = "'edge-client run' will label its scans" if fixed else f"{info.scan_count} scans"
    print(json.dumps(info.as_dict()) if as_json else f"Survey {survey_id}: {summary}.")
