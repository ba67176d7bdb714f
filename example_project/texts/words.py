"""Word statistics and an index of a text."""

import math
import unicodedata
from collections import Counter, defaultdict
from typing import Any

import regex
from charset_normalizer import from_bytes

WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{M}\p{N}]*(?:'\p{L}[\p{L}\p{M}]*)*")
LINE_END = regex.compile(r"\r\n?|\n")
# Soft hyphens and their like, and the colour codes in logs.
INVISIBLE = regex.compile(r"\p{Cf}|\x1b\[[0-9;]*m")
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
MOST_COMMON_COUNT = 10
LINES_PER_WORD = 20


class NotTextError(ValueError):
    """The data is not text in any of `ENCODINGS`."""


def decode(data: bytes) -> str:
    """Decode `data` with the first of `ENCODINGS` that fits, or raise `NotTextError`."""
    # Scoring takes accents and symbols for noise. With a sample too small to score, the first
    # encoding that decodes the whole text wins.
    match = from_bytes(
        data, cp_isolation=ENCODINGS, threshold=math.inf, steps=1, chunk_size=1
    ).best()
    if match is None or "\0" in str(match):
        raise NotTextError("This is not a text file in UTF-8, UTF-16 or Windows-1252.")
    return str(match)


def extract_words(text: str) -> list[str]:
    """Return the words of `text`, normalized for case, apostrophes and Unicode form.

    Invisible characters are removed.
    """
    visible = INVISIBLE.sub("", text).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return WORD.findall(unicodedata.normalize("NFKC", visible).lower())


def analyse(text: str) -> dict[str, Any]:
    """Return word statistics, and an index of each word's count and first line numbers."""
    counts: Counter[str] = Counter()
    line_numbers = defaultdict(list)
    lines = 0
    for line_number, line in enumerate(LINE_END.split(text), 1):
        line_words = extract_words(line)
        lines += bool(line_words)
        counts.update(line_words)
        for word in set(line_words):
            if len(line_numbers[word]) < LINES_PER_WORD:
                line_numbers[word].append(line_number)
    return {
        "words": counts.total(),
        "distinct": len(counts),
        "lines": lines,
        "commonest": counts.most_common(MOST_COMMON_COUNT),
        "index": [[word, counts[word], line_numbers[word]] for word in sorted(counts)],
    }
