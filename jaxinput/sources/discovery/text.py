"""Text files as editors and Windows tools save them: UTF-8, UTF-16, UTF-32 or a legacy code page."""

import codecs
import itertools
import re
from collections.abc import Iterable, Iterator

from jaxinput.errors import ConfigError, DataError

MAX_TEXT_BYTES = 1 << 26

# What Windows calls ANSI in the largest locales. A few class names are too little to tell more of them apart.
# With each goes what it makes of the others' text, and hardly ever of its own.
_CODE_PAGES = {
    "cp1252": "\ufffd|[^ -~]{4}",
    "gb18030": "[\ufffd\ue000-\uf8ff]|[a-z][^ -~][a-z]",
    "cp932": "[\ufffd\ue000-\uf8ff\uff61-\uff9f]|[a-z][^ -~][a-z]",
    "cp949": "[\ufffd\u4e00-\u9fff\uf900-\ufaff]|[a-z][^ -~][a-z]",
    "big5": "\ufffd|[a-z][^ -~][a-z]",
    "cp1251": "\ufffd|[a-z][\u0400-\u04ff]|[\u0430-\u044f][\u0410-\u042f]",
}
_WORD_PAST_ASCII = re.compile(rb"[A-Za-z]{0,20}[\x80-\xff][A-Za-z@-~\x80-\xff]{0,200}(?<![\]}])")
_SAMPLED_WORDS = 2000


def check_encoding(encoding: str | None) -> None:
    try:
        if encoding is None or b"a".decode(encoding) == "a":
            return
    except (LookupError, TypeError, ValueError):
        pass
    raise ConfigError(f"encoding must name a code page, such as 'cp1250', not {encoding!r}. Unicode needs no option.")


def encoding_of(head: bytes) -> str:
    """The Unicode encoding of a file that starts with a byte-order mark or an ASCII character."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    filled = "".join("x" if byte else "0" for byte in head[:4])
    return {"x0x0": "utf-16-le", "0x0x": "utf-16-be"}.get(filled, "utf-8-sig")


def is_legacy(data: bytes) -> bool:
    """Whether the text is in a code page, and not in Unicode."""
    if data.isascii() or encoding_of(data) != "utf-8-sig" or data.startswith(codecs.BOM_UTF8):
        return False
    try:
        data.decode()
    except UnicodeDecodeError as error:
        return error.reason != "unexpected end of data" or error.end - error.start == 1
    return False


def guess(samples: Iterable[bytes]) -> str:
    """The likeliest code page of some text that is not in Unicode, judged by its words that are not ASCII."""
    import chardet

    words = (match[0] for sample in samples for match in _WORD_PAST_ASCII.finditer(sample))
    evidence = b" ".join(dict.fromkeys(itertools.islice(words, _SAMPLED_WORDS)))
    likely = [page for page, odd in _CODE_PAGES.items() if not re.search(odd, evidence.decode(page, "replace"))]
    is_western = "cp1252" in likely and 2 * len(re.findall(rb"[A-Za-z]", evidence)) >= len(evidence)
    if len(likely) < 2 or is_western:
        return (likely or ["cp1252"])[0]
    found = chardet.detect(evidence, include_encodings=likely, no_match_encoding=likely[0])["encoding"]
    return codecs.lookup(found or likely[0]).name


def guess_note(name: str, encoding: str, sample: bytes) -> str:
    """The warning that goes with a `guess`."""
    word = _WORD_PAST_ASCII.search(sample)
    shown = f", which gives {word[0].decode(encoding, 'replace')[:30]!r}" if word else ""
    return (
        f"{name} is not in UTF-8, and was read as {encoding}{shown}. If that is wrong, save it as UTF-8 or pass "
        "encoding=."
    )


def decode(data: bytes, code_page: str = "cp1252") -> str:
    """Never fails: text that is not Unicode is read in `code_page`, and what is invalid there too as U+FFFD."""
    return data.decode(code_page if is_legacy(data) else encoding_of(data), errors="replace")


def as_utf8(chunks: Iterator[bytes], code_page: str | None = None) -> Iterator[bytes]:
    """A file's chunks in UTF-8, without a byte-order mark. Without `code_page`, legacy text is a `UnicodeError`."""
    first = next(chunks, b"")
    encoding = code_page or encoding_of(first)
    is_sure = encoding != "utf-8-sig" or first.startswith(codecs.BOM_UTF8)
    decoder = codecs.getincrementaldecoder(encoding)(errors="replace" if is_sure else "strict")
    for chunk in itertools.chain([first], chunks):
        yield chunk if not is_sure and chunk.isascii() and not decoder.getstate()[0] else decoder.decode(chunk).encode()


def lines(content: str) -> list[str]:
    """A list file's lines, stripped, without the blank ones and the comments."""
    return [line for line in map(str.strip, content.replace("\x1a", "").splitlines()) if line and line[0] != "#"]


def number(word: str) -> float:
    """Reads a coordinate, with a decimal point or a decimal comma."""
    try:
        return float(word.replace(",", "."))
    except ValueError:
        raise DataError(f"{word[:40]!r} is not a number.") from None
