"""The one reader, for converting and for streaming."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from arrowpack.sources.content import Content
from arrowpack.sources.lines import read_lines
from arrowpack.sources.parsing import parse_json
from arrowpack.sources.records import Chunk, Input, Piece, ReadOptions


def read(piece: Piece, options: ReadOptions, cursor: Any = None) -> Generator[Chunk, None, None]:
    with closing(Content(piece.input, options)) as content:
        content.as_text(options.encoding)
        done = piece.start
        for chunk in read_lines(content, piece, partial(parse_json, options.keys[0]), cursor):
            now = min(content.position, piece.stop or content.position)
            yield replace(chunk, stored_bytes=now - done)
            done = now


def divisible(input: Input, options: ReadOptions) -> bool:
    with closing(Content(input, options)) as content:
        content.as_text(options.encoding)
        return content.verbatim


def units_before(piece: Piece, options: ReadOptions) -> int:
    return max((c.units for c in read(Piece(piece.input, 0, piece.start), options)), default=0)
