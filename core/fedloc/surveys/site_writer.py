"""Writing a site file, preserving the formatting and comments of everything unchanged."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomlkit

from fedloc.errors import FedlocError, InvalidDataError
from fedloc.storage.files import write_atomically
from fedloc.storage.serialization import to_dict, to_json
from fedloc.surveys.plan_files import decode_plan, store_plan
from fedloc.surveys.scan import parse_label, to_json_label
from fedloc.surveys.site import (
    Floor,
    Point,
    RoomOutline,
    Site,
    load_site,
    validate_id,
    validate_size,
)

_MAX_OUTLINE_BYTES = 2_000_000


def write_site(
    path: Path, site: Site, previous_indexes: Sequence[int | None] | None = None
) -> None:
    """Write `site`, whose plans are data: URLs. New plans are stored in the directory `plans`.

    `previous_indexes` has, for each floor, the index of the table in `path` that it updates, or
    None for a new floor. By default, floors are matched by label, and then by plan and rooms.
    """
    try:
        site = replace(site, floors=tuple(map(_normalize_labels, site.floors)))
        for name in (site.name, *(floor.name for floor in site.floors)):
            name.encode()
    except (InvalidDataError, UnicodeEncodeError) as error:
        raise FedlocError(f"A name or label of the site is invalid: {error}.") from error
    _validate_site(site)
    old = load_site(path) if path.exists() else Site()
    if previous_indexes is None or not path.exists():
        previous_indexes = _match_floors(old.floors, site.floors)
    _validate_previous_indexes(previous_indexes, len(old.floors), len(site.floors))
    document: Any = tomlkit.parse(path.read_text("utf-8-sig") if path.exists() else "")
    for key in ("id", "name", "cell_m", "deny_aps", "origin"):
        if (value := getattr(site, key)) != getattr(old, key):
            _set_or_remove(
                document,
                key,
                _build_inline_table(to_dict(value)) if key == "origin" and value else value,
            )
    _update_floors(document, old.floors, site.floors, previous_indexes, path.parent)
    write_atomically(path, tomlkit.dumps(document).encode())


def _normalize_labels(floor: Floor) -> Floor:
    return replace(floor, floor=parse_label(floor.floor), building=parse_label(floor.building))


def _get_floor_key(floor: Floor) -> tuple[str, str]:
    return floor.building.lower(), floor.floor.lower()


def _validate_site(site: Site) -> None:
    if site.id:
        validate_id(site.id, "site id")
    floor_keys = set()
    for floor in site.floors:
        if _get_floor_key(floor) in floor_keys:
            raise FedlocError(
                f"Two floors have the same label {floor.floor!r} and building "
                f"{floor.building!r}. Change one."
            )
        floor_keys.add(_get_floor_key(floor))
        if floor.plan:
            decode_plan(floor.plan.image)
    validate_size(site, "the site")
    outline_bytes = len(to_json(site.without_plans()))
    if outline_bytes > _MAX_OUTLINE_BYTES:
        raise FedlocError(
            f"The rooms take {outline_bytes:,} bytes, over the limit of {_MAX_OUTLINE_BYTES:,}. "
            "Draw them with fewer corners."
        )


def _match_floors(old_floors: Sequence[Floor], floors: Sequence[Floor]) -> list[int | None]:
    """Return the index in `old_floors` of each floor, by label or else by plan and rooms."""
    index_by_key = {_get_floor_key(floor): index for index, floor in enumerate(old_floors)}
    indexes = [index_by_key.pop(_get_floor_key(floor), None) for floor in floors]
    index_by_content = {
        (old_floors[index].plan, old_floors[index].rooms): index for index in index_by_key.values()
    }
    return [
        index_by_content.pop((floor.plan, floor.rooms), None) if index is None else index
        for floor, index in zip(floors, indexes, strict=True)
    ]


def _validate_previous_indexes(
    previous_indexes: Sequence[int | None], old_floor_count: int, floor_count: int
) -> None:
    indexes = [index for index in previous_indexes if index is not None]
    valid_indexes = set(indexes) & set(range(old_floor_count))
    if len(previous_indexes) != floor_count or len(valid_indexes) != len(indexes):
        raise FedlocError(
            f"previous_indexes must have {floor_count} entries, each null or a distinct index "
            f"from 0 to {old_floor_count - 1}."
        )


def _update_floors(
    document: Any,
    old_floors: Sequence[Floor],
    floors: Sequence[Floor],
    previous_indexes: Sequence[int | None],
    directory: Path,
) -> None:
    old_tables = document.get("floors", ())
    if list(previous_indexes) == list(range(len(old_floors))):
        for table, old_floor, floor in zip(old_tables, old_floors, floors, strict=True):
            _update_floor_table(table, old_floor, floor, directory)
        return
    tables = tomlkit.aot()
    for floor, index in zip(floors, previous_indexes, strict=True):
        table = tomlkit.table()
        if index is None:
            table["floor"] = ""
        elif isinstance(old_tables[index], tomlkit.items.Table):
            table = old_tables[index]
        else:  # an inline table cannot be an item of an array of tables
            table.update(old_tables[index])
        old_floor = Floor("") if index is None else old_floors[index]
        _update_floor_table(table, old_floor, floor, directory)
        tables.append(table)
    _set_or_remove(document, "floors", tables)


def _update_floor_table(table: Any, old: Floor, new: Floor, directory: Path) -> None:
    if new.floor != old.floor:
        table["floor"] = to_json_label(new.floor) if new.floor else ""
    for key in ("building", "name"):
        if getattr(new, key) != getattr(old, key):
            table[key] = getattr(new, key)  # removing an empty one would remove its comment too
    if new.plan != old.plan:
        plan = None
        if new.plan:
            is_same_image = old.plan and old.plan.image == new.plan.image
            image = (
                table["plan"]["image"] if is_same_image else store_plan(new.plan.image, directory)
            )
            plan = _build_inline_table(to_dict(new.plan) | {"image": image})
        _set_or_remove(table, "plan", plan)
    if old.rooms:
        _update_room_tables(table["rooms"], old.rooms, new.rooms)
    elif new.rooms:
        room_tables = tomlkit.array().multiline(True)
        _update_room_tables(room_tables, (), new.rooms)
        table["rooms"] = room_tables


def _update_room_tables(
    tables: Any, old_rooms: Sequence[RoomOutline], rooms: Sequence[RoomOutline]
) -> None:
    """Edit `tables` in place. A room retains its table if its name or its polygon is unchanged."""
    index = 0
    for old_room in old_rooms:
        room = rooms[index] if index < len(rooms) else None
        if room is None or (room.name != old_room.name and room.polygon != old_room.polygon):
            del tables[index]
            continue
        if room.name != old_room.name:
            tables[index]["name"] = room.name
        if room.polygon != old_room.polygon:
            tables[index]["polygon"] = _to_lists(room.polygon)
        index += 1
    for room in rooms[index:]:
        values = {"name": room.name, "polygon": _to_lists(room.polygon)}
        tables.append(
            values if isinstance(tables, tomlkit.items.AoT) else _build_inline_table(values)
        )


def _to_lists(polygon: Sequence[Point]) -> list[list[float]]:
    return [list(corner) for corner in polygon]


def _build_inline_table(values: dict[str, Any]) -> Any:
    table = tomlkit.inline_table()
    table.update(values)
    return table


def _set_or_remove(table: Any, key: str, value: Any) -> None:
    if value:
        table[key] = value
    else:
        table.pop(key, None)
