"""The file of `nibble run --batch`: CSV as a spreadsheet saves it, or JSON Lines. One job a row."""

import contextlib
import csv
import io
import itertools
import json
import locale
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from comfy_nibble.commands import texts
from comfy_nibble.commands.settings import Setting
from comfy_nibble.errors import NibbleError

_KEY = re.compile(r".+\.\s*[^\W\d].*", re.DOTALL)  # NODE.INPUT, and not "version 1.2"
# Any other stray column is refused: it is more likely an input without its node, such as "prompt".
_NOTE = re.compile(r"#.*|(note|remark|comment)s?", re.DOTALL | re.IGNORECASE)
# What Excel, Calc, Numbers and Sheets call the row that sums up a table, in their commoner languages.
_TOTAL = re.compile(
    r"((grand|sub|overall) ?)?total(s|e|t| general| général| result)?|totaal|sum(me|a|ma)?|gesamt(summe)?"
    r"|(gesamt)?ergebnis|toplam|(общий )?итого?|всего|[合総集][計计]|总计|總計|汇总|합계|요약",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"\W*\d([\W\d]|E\+)*")
_IS_A_TOTAL = "It looks like the table's total, so it was not run. Delete it, or move it up if it is a job."
_FENCES = re.compile(r"\A(\s*)```\w*(.*)```\s*\Z", re.DOTALL)  # around a list that was copied from a chat
_ONE_COLUMN = "\x1f"  # a delimiter that no text holds
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # how .xlsx and .ods begin, and .xls
_WINDOWS_CODE_PAGES = [*(f"cp{number}" for number in range(1250, 1259)), "cp874", "cp932", "gbk", "cp949", "cp950"]


@dataclass(frozen=True)
class Row:
    number: int  # as the spreadsheet or the text editor shows it
    settings: list[Setting] = field(default_factory=list)
    fault: str | None = None


@dataclass(frozen=True)
class JobList:
    rows: list[Row]
    columns: list[str]  # the keys that all rows share


def read(path: Path) -> JobList:
    text = _FENCES.sub(r"\1\2", _decoded(path))
    if re.match(r"\s*(\{|\[\s*\{)", text) or path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        found = JobList(list(_json_rows(text, path)), [])
    else:
        found = _table(text, path)
    if not found.rows:
        raise NibbleError(f"{path} holds no job. Give each job a row, under a first row of NODE.INPUT names.")
    return found


def _decoded(path: Path) -> str:
    data = texts.read_bytes(path)
    if data.startswith(_WORKBOOKS):
        raise NibbleError(f"{path} is a workbook. Save its sheet as CSV.")
    with contextlib.suppress(UnicodeDecodeError):
        return data.decode(json.detect_encoding(data))
    import charset_normalizer

    # Excel's plain "CSV" is in the code page of the machine that saved it, most likely this one.
    likely = {locale.getpreferredencoding(False), "cp1252"} if sys.platform == "win32" else {"cp1252"}
    matches = charset_normalizer.from_bytes(data, cp_isolation=_WINDOWS_CODE_PAGES)
    match = next((match for match in matches if likely & set(match.could_be_from_charset)), matches.best())
    if match is None:
        raise NibbleError(f"{path} is not text in a known encoding. Save it as CSV UTF-8.")
    print(f"{path} is not Unicode, and is read as {match.encoding}. CSV UTF-8 needs no guess.", file=sys.stderr)
    return str(match)


def _json_rows(text: str, path: Path) -> Iterator[Row]:
    with contextlib.suppress(ValueError):  # one document, as PowerShell's ConvertTo-Json writes it
        whole = texts.parse_json(text, _with_unique_keys)
        for number, content in enumerate(whole if isinstance(whole, list) else [whole], 1):
            yield _json_row(number, content, path)
        return
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        try:
            yield _json_row(number, texts.parse_json(line.lstrip("\ufeff"), _with_unique_keys), path)
        except ValueError as error:
            yield Row(number, fault=f"It is not a JSON object on one line ({error}).")


def _with_unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    content = dict(pairs)
    if len(content) < len(pairs):
        raise ValueError("a key is given twice")
    return content


def _json_row(number: int, content: object, path: Path) -> Row:
    if not isinstance(content, dict):
        return Row(number, fault='It is not a JSON object such as {"sampler.seed": 7}.')
    given = {key: value for key, value in content.items() if value is not None and not _NOTE.fullmatch(key)}
    return Row(number, [Setting(key, value, path.parent) for key, value in given.items()])


def _table(text: str, path: Path) -> JobList:
    lines = io.StringIO(text, newline=None)
    header_row, delimiter, header = _header(lines, path)
    columns = [name for name in header if name and not _NOTE.fullmatch(name)]
    for name in columns:
        if not _KEY.fullmatch(name):
            advice = f"Name it NODE.INPUT, or #{name} to have it passed over."
            raise NibbleError(f"{path}, row {header_row}: the column {name!r} names no input. {advice}")
        if columns.count(name) > 1:
            raise NibbleError(f"{path}, row {header_row}: there are two columns {name}. Keep one.")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows: list[Row] = []
    total = None  # the number of the latest row that looks like one
    for number in itertools.count(header_row + 1):
        try:
            cells = next(reader)
        except StopIteration:
            break
        except csv.Error as error:
            rows.append(Row(number, fault=f'Its quotes do not pair up ({error}). Within quotes, write "" for one.'))
            continue
        filled = [(name, cell) for name, cell in itertools.zip_longest(header, cells, fillvalue="") if cell.strip()]
        if _looks_like_a_total([cell.strip() for _, cell in filled]):
            total = number
        if stray := [cell for name, cell in filled if not name]:
            advice = f"Name its column, or put a text with a {delimiter!r} in quotes."
            rows.append(Row(number, fault=f"{stray[0][:200]!r} is under no column's name. {advice}"))
        elif given := [(name, cell) for name, cell in filled if name in columns]:
            rows.append(Row(number, [Setting(name, cell, path.parent, delimiter == ";") for name, cell in given]))
    if len(rows) > 1 and rows[-1].number == total:
        rows[-1] = Row(rows[-1].number, fault=_IS_A_TOTAL)
    return JobList(rows, columns)


def _looks_like_a_total(cells: list[str]) -> bool:
    """It may still be a prompt of one word, so it is refused and not passed over. Run, its sums could take hours."""
    if len(cells) < 2:
        return False
    label, *figures = cells
    return bool(_TOTAL.fullmatch(label.rstrip(": "))) and all(map(_NUMBER.fullmatch, figures))


def _header(lines: Iterator[str], path: Path) -> tuple[int, str, list[str]]:
    """Its row's number, the delimiter and the names. A title or Excel's "sep=;" may stand above it."""
    for number, line in enumerate(lines, 1):
        try:
            delimiter = csv.Sniffer().sniff(line[:4096], delimiters=",;\t|").delimiter
        except csv.Error:
            delimiter = _ONE_COLUMN
        with contextlib.suppress(csv.Error):
            names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            if not line.startswith("# ") and any(map(_KEY.fullmatch, names)):
                return number, delimiter, names
    raise NibbleError(f"{path} has no row that names its columns. Start it with one such as: prompt.text,sampler.seed")
