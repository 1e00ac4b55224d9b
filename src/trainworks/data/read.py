"""Rows from a source, whatever holds them."""

from collections.abc import Iterator
from pathlib import Path

from trainworks.config.data import Format, Source
from trainworks.data import hub
from trainworks.data.json_files import json_rows
from trainworks.data.rows import Row
from trainworks.data.sources import files_of, format_of, is_hub
from trainworks.data.text_files import open_text, text_rows


def read_rows(source: Source) -> Iterator[Row]:
    if is_hub(source.path):
        for number, record in enumerate(hub.records(source), 1):
            yield Row(source.path, number, record)
        return
    for file in files_of(source):
        match source.format or format_of(file) or _sniff(file, source):
            case "json":
                yield from json_rows(file, source.encoding)
            case _:
                yield from text_rows(file, source.encoding, source.separator)


def _sniff(file: Path, source: Source) -> Format:
    with open_text(file, source.encoding) as text:
        return "json" if text.read(4096).lstrip().startswith(('{"', "[{")) else "text"
