"""A device's config file."""

from dataclasses import dataclass
from typing import Annotated

from fedloc.storage.serialization import Key


@dataclass(frozen=True)
class DeviceConfig:
    """Each setting is the default of the option with its name, which also checks its value. So a
    number or a boolean may be written in quotes."""

    broker: Annotated[str | None, Key("broker")] = None
    allow_plain: Annotated[bool | str | None, Key("allow_plain")] = None
    id: Annotated[str | int | None, Key("id")] = None
    site_id: Annotated[str | int | None, Key("site_id")] = None
    scanner: Annotated[str | None, Key("scanner")] = None
    interface: Annotated[str | None, Key("interface")] = None
    interval: Annotated[float | str | None, Key("interval")] = None
    no_scan: Annotated[bool | str | None, Key("no_scan")] = None
    publish_fixes: Annotated[bool | str | None, Key("publish_fixes")] = None
    no_daily_scans: Annotated[bool | str | None, Key("no_daily_scans")] = None
    page: Annotated[str | int | None, Key("page")] = None
    site: Annotated[str | None, Key("site")] = None
    link_dbm: Annotated[int | str | None, Key("link_dbm")] = None
