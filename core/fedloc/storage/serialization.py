"""Dataclasses to and from JSON or TOML values, validated against their annotations.

A field of a stored or transmitted record names its key, so renaming the field changes no format:

    radius_m: Annotated[float, Key("radius_m"), Range(0, 1000)] = 4.0

A NamedTuple is stored as a list, by position. A record can gain fields: a missing key takes the
field's default, and so does the end of a list. An unknown key is skipped in what programs wrote,
and rejected in what people typed.
"""

import dataclasses
import json
import sys
import zlib
from collections.abc import Callable, Mapping
from functools import cache, partial
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin

import cattrs
from cattrs.cols import homogenous_tuple_structure_factory, is_namedtuple
from cattrs.gen import make_dict_structure_fn, make_hetero_tuple_structure_fn

from fedloc.errors import InvalidDataError
from fedloc.storage.formats import Document, Format, migrate_document

T = TypeVar("T")
_Hook = Callable[[Any, Any], Any]
"""A cattrs structure hook: takes a JSON value and the annotated type."""

_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "true or false",
    list: "a list",
    dict: "a table",
    NoneType: "null",
}


class Key(NamedTuple):
    """The name of a field in JSON and TOML."""

    name: str


class Range(NamedTuple):
    """The inclusive bounds of a numeric field, checked when it is read."""

    low: float
    high: float


class _Field(NamedTuple):
    name: str
    key: str
    value_type: Any
    limits: Range | None
    is_required: bool


def to_dict(record: Any) -> dict[str, Any]:
    """The fields of the dataclass `record` by key, one level deep."""
    return {field.key: getattr(record, field.name) for field in _get_fields(record.__class__)}


def get_keys(record_type: type) -> list[str]:
    return [field.key for field in _get_fields(record_type)]


def to_json(record: object) -> bytes:
    return json.dumps(record, default=to_dict, separators=(",", ":"), allow_nan=False).encode()


def parse_json(text: bytes | str) -> Any:
    """Raises InvalidDataError if `text` is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidDataError(f"it is not valid JSON: {error}") from None


def from_json(record_type: type[T], text: bytes | str, format: Format[Document] | None = None) -> T:
    """Parse a record that a program wrote, migrating it if it has a `format`.

    Raises InvalidDataError.
    """
    value = parse_json(text)
    return from_plain(
        record_type, migrate_document(format, value) if format else value, strict=False
    )


def from_plain(record_type: type[T], value: Any, strict: bool = True) -> T:
    """Build a record from dicts and lists. With `strict`, an unknown key is an error.

    Raises InvalidDataError with the path of the first invalid value.
    """
    return _build_converter(strict).structure(value, record_type)


def inflate(content: bytes, limit_bytes: int, wbits: int = zlib.MAX_WBITS) -> bytes:
    """Decompress untrusted `content` to at most `limit_bytes`. Raises InvalidDataError."""
    stream = zlib.decompressobj(wbits)
    try:
        decompressed = stream.decompress(content, limit_bytes)
    except zlib.error as error:
        raise InvalidDataError(f"compressed data is corrupt ({error})") from error
    if not stream.eof:
        raise InvalidDataError(
            f"compressed data is truncated or too large (max {limit_bytes:,} bytes)"
        )
    return decompressed


@cache
def _get_fields(record_type: Any) -> tuple[_Field, ...]:
    fields = []
    for field in dataclasses.fields(record_type):
        is_annotated = get_origin(field.type) is Annotated
        value_type, *markers = get_args(field.type) if is_annotated else (field.type,)
        key = next((marker.name for marker in markers if isinstance(marker, Key)), field.name)
        limits = next((marker for marker in markers if isinstance(marker, Range)), None)
        is_required = (
            field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
        )
        fields.append(_Field(field.name, key, value_type, limits, is_required))
    return tuple(fields)


@cache
def _build_converter(strict: bool) -> cattrs.Converter:
    """By default cattrs coerces: "3" to 3, and any iterable to a tuple. These hooks reject that."""
    # Detailed validation would wrap a bug in an exception group, and slows a cold start.
    converter = cattrs.Converter(detailed_validation=False)
    factories: list[tuple[Callable[[Any], bool], Callable[[Any], _Hook]]] = [
        (_is_scalar, _build_scalar_hook),
        (lambda kind: get_origin(kind) is Literal, lambda _: _structure_literal),
        (lambda kind: get_origin(kind) is Mapping, partial(_build_mapping_hook, converter)),
        (lambda kind: get_origin(kind) is tuple, partial(_build_tuple_hook, converter)),
        (is_namedtuple, partial(_build_row_hook, converter, strict)),
        (dataclasses.is_dataclass, partial(_build_record_hook, converter, strict)),
    ]
    for predicate, factory in factories:
        converter.register_structure_hook_factory(predicate, factory)
    # cattrs looks these up by class before it tries the factories.
    for scalar_type in (int, float, str, bool):
        converter.register_structure_hook(scalar_type, _build_scalar_hook(scalar_type))
    return converter


def _is_scalar(value_type: Any) -> bool:
    return isinstance(value_type, UnionType) and set(get_args(value_type)) <= _TYPE_NAMES.keys()


def _build_scalar_hook(value_type: Any) -> _Hook:
    allowed_types = get_args(value_type) or (value_type,)

    def structure(value: Any, _: Any) -> Any:
        if type(value) in allowed_types and type(value) is not float:
            return value
        is_finite_number = type(value) in (int, float) and abs(value) <= sys.float_info.max
        if float in allowed_types and is_finite_number:
            return float(value)
        raise _build_error(value, _TYPE_NAMES[allowed_types[0]])

    return structure


def _structure_literal(value: Any, literal: Any) -> Any:
    if value not in get_args(literal):
        raise _build_error(value, f"one of {get_args(literal)}")
    return value


def _build_mapping_hook(converter: cattrs.Converter, mapping_type: Any) -> _Hook:
    structure = converter.gen_structure_mapping(mapping_type)
    return lambda value, _: structure(_require_type(value, dict), mapping_type)


def _build_tuple_hook(converter: cattrs.Converter, tuple_type: Any) -> _Hook:
    item_types = get_args(tuple_type)
    if item_types[-1] is ...:
        structure = homogenous_tuple_structure_factory(tuple_type, converter)
        return lambda value, _: structure(_require_type(value, list), tuple_type)
    structure_items = make_hetero_tuple_structure_fn(tuple_type, converter)

    def structure_fixed(value: Any, _: Any) -> Any:
        if type(value) is not list or len(value) != len(item_types):
            raise _build_error(value, f"a list of {len(item_types)}")
        return structure_items(value, tuple_type)

    return structure_fixed


def _build_row_hook(converter: cattrs.Converter, strict: bool, row_type: Any) -> _Hook:
    item_types = list(row_type.__annotations__.values())
    item_hooks = [(converter.get_structure_hook(item_type), item_type) for item_type in item_types]
    min_length = len(item_types) - len(row_type._field_defaults)
    max_length = len(item_types) if strict else sys.maxsize

    has_exact_types = set(item_types) <= {int, str, bool}

    def structure(value: Any, _: Any) -> Any:
        # A model has thousands of rows, so valid ones skip the hooks.
        if has_exact_types and type(value) is list and list(map(type, value)) == item_types:
            return row_type(*value)
        if type(value) is not list or not min_length <= len(value) <= max_length:
            raise _build_error(value, f"a list of {min_length}")
        pairs = zip(item_hooks, value, strict=False)
        return row_type(*[hook(item, item_type) for (hook, item_type), item in pairs])

    return structure


def _build_record_hook(converter: cattrs.Converter, strict: bool, record_type: Any) -> _Hook:
    fields = _get_fields(record_type)
    keys = get_keys(record_type)
    overrides: dict[str, Any] = {
        field.name: cattrs.override(
            rename=field.key, struct_hook=partial(_structure_field, converter, field)
        )
        for field in fields
    }
    structure_fields = make_dict_structure_fn(record_type, converter, **overrides)

    def structure(value: Any, _: Any) -> Any:
        table = {key.replace("-", "_"): item for key, item in _require_type(value, dict).items()}
        for key in table:
            if strict and key not in keys:
                raise InvalidDataError(f"{key[:40]!r} is not one of: {', '.join(keys)}")
        for field in fields:
            if field.is_required and field.key not in table:
                raise InvalidDataError(f"{field.key} is missing")
        return structure_fields(table, record_type)

    return structure


def _structure_field(converter: cattrs.Converter, field: _Field, value: Any, _: Any) -> Any:
    try:
        structured = converter.structure(value, field.value_type)
        limits = field.limits
        if limits and structured is not None and not limits.low <= structured <= limits.high:
            raise _build_error(value, f"from {limits.low:.15g} to {limits.high:.15g}")
    except InvalidDataError as error:
        raise InvalidDataError(f"{field.key}: {error}") from None
    return structured


def _require_type(value: Any, expected_type: type) -> Any:
    if type(value) is not expected_type:
        raise _build_error(value, _TYPE_NAMES[expected_type])
    return value


def _build_error(value: Any, expected: str) -> InvalidDataError:
    return InvalidDataError(f"{repr(value)[:40]} should be {expected}")
