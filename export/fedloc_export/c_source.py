"""Formatting values as C99 source."""

import string

_UNESCAPED_BYTES = frozenset(f"{string.ascii_letters}{string.digits} .,_-+()".encode())
_BYTES_PER_LINE = 24


def format_c_string(text: str) -> str:
    """Return `text` as a UTF-8 string literal.

    Every byte that could end a string or a comment, or start a trigraph, becomes an octal escape.
    """
    escaped = "".join(
        chr(byte) if byte in _UNESCAPED_BYTES else f"\\{byte:03o}" for byte in text.encode()
    )
    return f'"{escaped}"'


def format_c_bytes(content: bytes) -> str:
    """Return `content` as the items of an array initializer, without the braces."""
    return ",\n".join(
        ",".join(map(str, content[start : start + _BYTES_PER_LINE]))
        for start in range(0, len(content), _BYTES_PER_LINE)
    )
