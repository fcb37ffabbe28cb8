"""Rules out text that a pattern cannot match, in one pass of about 2 ns a byte.

`re` backtracks at each offset, which costs up to 100 ns a byte for the patterns that find secrets. Each of them
therefore has a hint: a pattern without lookarounds that matches every text that it does, also when that text is a
string in JSON or in a `repr`. Hints run on the finite automaton of Rust's `regex` crate, which pydantic includes.
RE2 would release the GIL on each call, and then wait for a busy thread to return it.
"""

from collections.abc import Callable

from pydantic_core import SchemaValidator, core_schema

SPACE = r"(?:[\s\x1c-\x1f]|\\(?:[tnrf]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}))"
"""What `\\s` matches in `re`, or an escape sequence."""


def compile_prefilter(*hints: str) -> Callable[[str], bool]:
    """Return a function that tells whether any of `hints` matches the result of `to_searchable_text`."""
    pattern = "|".join(f"(?:{hint})" for hint in hints)
    return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex")).isinstance_python


def to_searchable_text(text: str) -> str:
    """Replace lone surrogates, which fail any prefilter, and the Turkish letters that only `re` equates with `i`."""
    if text.isascii():
        return text
    return text.encode(errors="replace").decode().replace("\u0130", "i").replace("\u0131", "i")
