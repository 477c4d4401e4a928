"""The site as its owner describes it: floors, room outlines and floor plans."""

import base64
import re
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

from fedloc.errors import CorruptionError, FedlocError, InvalidDataError
from fedloc.storage.files import read_file
from fedloc.storage.serialization import Key, Range, from_json, from_plain, to_json
from fedloc.surveys.bssids import extract_bssid
from fedloc.surveys.geography import Origin
from fedloc.surveys.scan import normalize_ap_name, normalize_text, parse_label, validate_name

MAX_SITE_BYTES = 12_000_000
_BASE64_BYTES_PER_MB = 1e6 * 4 / 3
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
Point = tuple[float, float]


def is_id(text: str) -> bool:
    """Return whether `text` is safe as a site or device id in topics, ACLs and file names."""
    return _ID.fullmatch(text) is not None


def validate_id(text: str, description: str) -> str:
    if not is_id(text):
        raise FedlocError(
            f"{text[:80]!r} cannot be a {description}. "
            "Use up to 64 letters, digits, '.', '_' and '-', starting with a letter or digit."
        )
    return text


@dataclass(frozen=True)
class RoomOutline:
    name: Annotated[str, Key("name")]
    polygon: Annotated[tuple[Point, ...], Key("polygon")]

    def __post_init__(self) -> None:
        if not validate_name(self.name) or not 3 <= len(self.polygon) <= 1000:
            raise InvalidDataError(f"the room {self.name!r} needs a name and 3 to 1,000 corners")

    @property
    def area_m2(self) -> float:
        corners = [(x - self.polygon[0][0], y - self.polygon[0][1]) for x, y in self.polygon]
        edges = pairwise(corners)
        return abs(sum(x0 * y1 - x1 * y0 for (x0, y0), (x1, y1) in edges)) / 2


@dataclass(frozen=True)
class FloorPlan:
    image: Annotated[str, Key("image")]
    """A path in the site file; a data: URL once loaded."""
    width_m: Annotated[float, Key("width_m")]
    origin: Annotated[Point, Key("origin")] = (0.0, 0.0)
    """The site coordinates of the image's bottom left corner."""

    def __post_init__(self) -> None:
        if self.width_m <= 0:
            raise InvalidDataError(f"width_m must be above 0, not {self.width_m}")


@dataclass(frozen=True)
class Floor:
    floor: Annotated[str, Key("floor")]
    building: Annotated[str, Key("building")] = ""
    name: Annotated[str, Key("name")] = ""
    rooms: Annotated[tuple[RoomOutline, ...], Key("rooms")] = ()
    plan: Annotated[FloorPlan | None, Key("plan")] = None

    def matches_floor(self, building: str, floor: str) -> bool:
        """Compare the labels, ignoring case. An empty `self.building` matches any `building`."""
        return self.floor.lower() == floor.lower() and self.building.lower() in (
            "",
            building.lower(),
        )


@dataclass(frozen=True)
class Site:
    id: Annotated[str, Key("id")] = ""
    name: Annotated[str, Key("name")] = ""
    cell_m: Annotated[float | None, Key("cell_m"), Range(0.1, 1000)] = None
    deny_aps: Annotated[tuple[str, ...], Key("deny_aps")] = ()
    """BSSIDs or their beginnings, which never enter the model."""
    floors: Annotated[tuple[Floor, ...], Key("floors")] = ()
    origin: Annotated[Origin | None, Key("origin")] = None
    """Where x and y are 0, for surveys in degrees and fixes that give them."""

    def __post_init__(self) -> None:
        for pattern in self.deny_aps:
            validate_name(pattern)

    def is_ap_denied(self, ap: str) -> bool:
        return is_denied(ap, self.deny_aps)

    def with_origin(self, origin: Origin | None) -> "Site":
        """Return the site with `origin`, unless it already has one."""
        return replace(self, origin=self.origin or origin)

    def without_plans(self) -> "Site":
        return replace(self, floors=tuple(replace(floor, plan=None) for floor in self.floors))


def is_denied(ap: str, patterns: tuple[str, ...]) -> bool:
    """Return whether one of `patterns` is `ap`, or the BSSID in `ap`, or a prefix of either."""
    if not patterns:
        return False
    return any(_matches_patterns(name, patterns) for name in {ap, extract_bssid(ap) or ap})


def _matches_patterns(ap: str, patterns: tuple[str, ...]) -> bool:
    name = ap.lower()
    return any(
        name == (extract_bssid(pattern) or normalize_ap_name(pattern)).lower()
        or (":" in name and name.startswith(pattern.lower().replace("-", ":")))
        for pattern in patterns
        if pattern
    )


def load_site(path: Path | None) -> Site:
    """Read the site file `path`, with its plans as data: URLs. None gives an empty site."""
    from fedloc.storage.settings import read_toml  # slow to import, and `locate` has no need of it

    if path is None:
        return Site()
    table = read_toml(path, "site file")
    try:
        floors = table.get("floors")
        for floor in floors if isinstance(floors, list) else ():
            _normalize_floor_labels(floor)
        site = from_plain(Site, table)
    except InvalidDataError as error:
        raise FedlocError(f"{path}: {error}. See docs/reference/site-file.md.") from error
    if site.id:
        validate_id(site.id, "site id")
    floors = tuple(_embed_plan_image(_normalize_names(floor), path.parent) for floor in site.floors)
    site = replace(site, name=normalize_text(site.name), floors=floors)
    validate_size(site, str(path))
    return site


def validate_size(site: Site, description: str) -> None:
    """Raise FedlocError if `site`, whose plans are data: URLs, exceeds `MAX_SITE_BYTES`."""
    size_bytes = len(to_json(site))
    if size_bytes > MAX_SITE_BYTES:
        raise FedlocError(
            f"The floor plans of {description} take {size_bytes / _BASE64_BYTES_PER_MB:.1f} MB "
            f"together, over the limit of {MAX_SITE_BYTES / _BASE64_BYTES_PER_MB:.0f} MB. "
            "Scale them down."
        )


def _normalize_floor_labels(floor: Any) -> None:
    for key in ("floor", "building"):
        if isinstance(floor, dict) and isinstance(floor.get(key), int | float | str):
            floor[key] = parse_label(str(floor[key]))


def _normalize_names(floor: Floor) -> Floor:
    """Normalize names as in surveys. A blank room name is unchanged, as it cannot be empty."""
    rooms = tuple(
        replace(room, name=normalize_text(room.name) or room.name) for room in floor.rooms
    )
    return replace(floor, name=normalize_text(floor.name), rooms=rooms)


def _embed_plan_image(floor: Floor, directory: Path) -> Floor:
    if floor.plan is None:
        return floor
    path = directory / floor.plan.image
    url = to_data_url(read_file(path, "floor plan", MAX_SITE_BYTES), f"The floor plan {path}")
    return replace(floor, plan=replace(floor.plan, image=url))


def to_data_url(content: bytes, description: str) -> str:
    if content.startswith(b"\x89PNG"):
        image_type = "png"
    elif content.startswith(b"\xff\xd8"):
        image_type = "jpeg"
    elif b"<svg" in content[:4096]:
        image_type = "svg+xml"
    else:
        raise FedlocError(f"{description} is not a PNG, JPEG or SVG image. Convert it.")
    return f"data:image/{image_type};base64,{base64.b64encode(content).decode()}"


def load_stored_site(path: Path) -> Site | None:
    """Read the JSON copy of the site, plans included, at `path`. Return None if it is absent."""
    try:
        return from_json(Site, read_file(path, "site", MAX_SITE_BYTES)) if path.exists() else None
    except InvalidDataError as error:
        raise CorruptionError(
            f"{path} is corrupt ({error}). Delete it: a device fetches it again, and a coordinator "
            "recreates it from --site."
        ) from error
