"""The commands that show device positions: `where`, `history` and `console`."""

import json
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedloc.cli.options import PATH_TYPE, json_option
from fedloc.errors import FedlocError
from fedloc_coordinator.cli.options import state_option

if TYPE_CHECKING:
    from fedloc_coordinator.tracking.history import FixDocument, Gap

_MAX_PRINTED_GAPS = 10


@click.command()
@click.argument("name", required=False)
@click.option(
    "--at", metavar="TIME", help="Such as 'Thursday 14:30', '2027-03-01 14:30' or '2 h ago'."
)
@state_option
@json_option
def where(name: str | None, at: str | None, state: Path, as_json: bool) -> None:
    """Show where NAME, or each device that publishes its fixes, was last located."""
    from fedloc_coordinator.device_lookup import find_device_id
    from fedloc_coordinator.tracking.history import FixHistory
    from fedloc_coordinator.tracking.times import parse_time

    fix_history = FixHistory(state)
    device_id = find_device_id(state, fix_history, name) if name else None
    now_s = fix_history.get_time_s()
    at_s = parse_time(at, now_s)
    fixes = fix_history.load_latest_fixes(device_id, at_s)
    if not fixes and at:
        click.echo("There is no fix from before then.", err=True)
    elif not fixes:
        click.echo("There is no fix yet. Devices must be enrolled with --publish-fixes.", err=True)
    elif as_json:
        print(*map(json.dumps, fixes), sep="\n")
    else:
        _print_fixes(fixes, now_s, at_s)


def _print_fixes(documents: Sequence["FixDocument"], now_s: float, at_s: float | None) -> None:
    from fedloc.terminal import print_table
    from fedloc_coordinator.tracking.history import MIN_GAP_S

    rows = []
    for document in documents:
        rows.append(_build_fix_row(document["device"], document, now_s))
        if "last_known" in document:
            rows.append(_build_fix_row("  last known", document["last_known"], now_s))
        if at_s is not None and at_s - document["timestamp"] > MIN_GAP_S:
            rows.append(["  gap", "no later fix", f"up to {_format_local_time(at_s)}"])
    print_table(["Device", "Where", "When"], rows)


def _build_fix_row(label: str, document: "FixDocument", now_s: float) -> list[str]:
    from fedloc.model.fix import Fix
    from fedloc_coordinator.cli.status_output import format_age

    fix = Fix._make(document.get(field) for field in Fix._fields)
    time_s = document["timestamp"]
    return [label, str(fix), f"{_format_local_time(time_s)} ({format_age(max(now_s - time_s, 0))})"]


def _format_local_time(time_s: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(time_s))


@click.command()
@click.argument("name")
@click.option("--from", "start", metavar="TIME", help="[default: the first stored fix]")
@click.option("--to", "end", metavar="TIME", help="[default: now]")
@click.option(
    "-o", "--output", type=PATH_TYPE, metavar="OUT.csv", help="[default: standard output]"
)
@click.option("--gaps", is_flag=True, help="List the periods without a fix, instead of the fixes.")
@click.option("--erase", is_flag=True, help="Overwrite all fixes of NAME, which must be exact.")
@state_option
@json_option
def history(
    name: str,
    start: str | None,
    end: str | None,
    output: Path | None,
    gaps: bool,
    erase: bool,
    state: Path,
    as_json: bool,
) -> None:
    """Write NAME's past fixes as CSV, or erase them. Gaps are reported on standard error."""
    from fedloc.storage.serialization import to_dict
    from fedloc_coordinator.device_lookup import find_device_id
    from fedloc_coordinator.tracking.csv_export import format_fixes_csv, format_gaps_csv
    from fedloc_coordinator.tracking.history import FixHistory
    from fedloc_coordinator.tracking.times import parse_time_range

    if erase and (start or end or output or gaps):
        raise click.UsageError(
            "--erase deletes all of its fixes. Leave out --from, --to, --gaps and -o."
        )
    if erase:
        _erase_history(state, name)
        return
    fix_history = FixHistory(state)
    device_id = find_device_id(state, fix_history, name)
    start_s, end_s = parse_time_range(start, end, fix_history.get_time_s())
    period_gaps = fix_history.find_gaps(device_id, start_s, end_s)
    if gaps:
        documents = map(to_dict, period_gaps)
        chunks = _format_json_lines(documents) if as_json else format_gaps_csv(period_gaps)
    else:
        fixes = fix_history.iterate_fixes(device_id, start_s, end_s)
        chunks = _format_json_lines(fixes) if as_json else format_fixes_csv(fixes)
    _write_output(chunks, output, state)
    if not gaps:
        _report_gaps(period_gaps)


def _erase_history(state_directory: Path, name: str) -> None:
    from fedloc_coordinator.device_erasure import erase_device

    result = erase_device(state_directory, name)
    click.echo(f"Erased {result.fix_count:,} fixes of {name}.", err=True)
    for warning in result.warnings:
        click.echo(warning, err=True)


def _format_json_lines(documents: Iterable[object]) -> Iterator[str]:
    return (json.dumps(document) + "\n" for document in documents)


def _write_output(chunks: Iterable[str], output_path: Path | None, state_directory: Path) -> None:
    from fedloc.storage.files import check_writable, write_atomically

    if output_path:
        check_writable(output_path, inputs=list(state_directory.iterdir()))
        write_atomically(output_path, "".join(chunks).encode(), 0o600)
    else:
        sys.stdout.writelines(chunks)


def _report_gaps(gaps: Sequence["Gap"]) -> None:
    if len(gaps) > _MAX_PRINTED_GAPS:
        click.echo(f"There are {len(gaps):,} gaps, which --gaps lists. The latest:", err=True)
    for gap in gaps[-_MAX_PRINTED_GAPS:]:
        end_text = "now" if gap.end_s is None else _format_local_time(gap.end_s)
        click.echo(f"Gap: no fix from {_format_local_time(gap.start_s)} to {end_text}.", err=True)


@click.command()
@state_option
@click.option("--read-only", is_flag=True, help="The link with read-only access.")
@click.option(
    "--reset", is_flag=True, help="Create new tokens, which invalidates all earlier links."
)
@json_option
def console(state: Path, read_only: bool, reset: bool, as_json: bool) -> None:
    """Print the link to the console of 'serve --console', with its token."""
    from fedloc.web.server import Address
    from fedloc_coordinator.storage.service_status import ServiceStatus
    from fedloc_coordinator.web.credentials import ConsoleCredentials

    address_text = ServiceStatus.load(state).console
    if not address_text:
        raise FedlocError(
            f"No console is served from {state}. Start 'coordinator serve --console 8080'."
        )
    address = Address.parse(address_text)
    credentials = ConsoleCredentials(state)
    if reset:
        credentials.reset_tokens()
    link = credentials.format_link(address, read_only)
    token = credentials.ensure_token(read_only)
    print(json.dumps({"link": link, "token": token}) if as_json else link)
    if explanation := credentials.explain_browser_warning(address):
        click.echo(explanation, err=True)
