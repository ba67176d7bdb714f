"""The tabs that mark typed values and binary data in stored JSON.

The json module escapes every tab in a string, so no user's value can contain a marker. It neither
writes nor reports whitespace, so while it runs, a random key replaces each marker.
"""

import secrets
from binascii import a2b_base64, b2a_base64

TYPE_PREFIX = '{\t"$type":'
TYPE_KEY, BINARY_KEY = (f"${secrets.token_hex(16)}" for _ in range(2))
_TYPE_LABEL, _BINARY_LABEL = '"$type":', '"bytes":'


def insert_markers(text: str, buffers: list[bytes | bytearray]) -> str:
    """Return the stored form of `text`, with `buffers` in base64 in place of its BINARY_KEYs.

    Passing base64 through the json module would take longer than producing it.
    """
    first, *segments = text.replace(f'{{"{TYPE_KEY}":', TYPE_PREFIX).split(f'"{BINARY_KEY}"')
    parts = [first]
    for buffer, segment in zip(buffers, segments, strict=True):
        parts += '\t"', b2a_base64(buffer, newline=False).decode("ascii"), '"', segment
    return "".join(parts)


def extract_markers(stored: str) -> tuple[str, list[bytearray]]:
    """Return JSON in which `{BINARY_KEY: index}` replaces each buffer, and those buffers."""
    parts: list[str] = []
    buffers, position = list[bytearray](), 0
    # `find` skips base64 many times faster than `split` or a regular expression.
    while (tab := stored.find("\t", position)) >= 0:
        parts.append(stored[position:tab])
        position = tab + 1
        if stored.startswith(_TYPE_LABEL, position):
            parts.append(f'"{TYPE_KEY}":')
            position += len(_TYPE_LABEL)
        elif stored.endswith(_BINARY_LABEL, 0, tab) and stored.startswith('"', position):
            end = stored.index('"', position + 1)
            parts.append(f'{{"{BINARY_KEY}":{len(buffers)}}}')
            # A bytearray, so that an array over it is writable.
            buffers.append(bytearray(a2b_base64(stored[position + 1 : end])))
            position = end + 1
        else:
            parts.append("\t")
    return "".join([*parts, stored[position:]]), buffers
