"""Users' names, as identifiers that mean nothing else to C or C++."""

from __future__ import annotations

import ctypes
import ctypes.util
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from ...ir.support.errors import BadValue

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield compl
    concept const const_cast consteval constexpr constinit continue decltype default delete do double dynamic_cast else
    enum explicit export extern false float for friend goto if inline int long main mutable namespace new noexcept not
    not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return short
    signed sizeof static static_assert static_cast std struct switch template this thread_local throw true try typedef
    typeid typename typeof typeof_unqual union unsigned using virtual void volatile while xor xor_eq
"""
_MACROS = "I assert complex errno imaginary linux math_errhandling noreturn offsetof stderr stdin stdout unix"
_RESERVED = frozenset(f"{_KEYWORDS} {_MACROS}".split())
# The standard types, and what looks like a macro: `EOF`, `M_PI`.
_LOOKS_RESERVED = re.compile(r"(u?int\d+|size|ptrdiff|w?char\d*)_t|[A-Z][A-Z0-9_]{2,}")


def function_name(name: str | None, library: Path) -> str:
    """The name that was asked for, or else the library's."""
    if name is None:
        name = _identifier(library.stem.removeprefix("lib") or library.stem, "model")
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise BadValue(f"the name {name!r} is not a C identifier: use letters, digits and _, and start with a letter")
    if name in _RESERVED or hasattr(ctypes.CDLL(ctypes.util.find_library("m")), name):  # and so in libc
        raise BadValue(f"the name {name!r} means something else in C or C++: give the function another `name`")
    return name


def parameter_names(texts: Iterable[str], taken: Iterable[str]) -> list[str]:
    """A different one for each. `params["w"]` becomes `params_w`."""
    used = set(taken)
    names = []
    for text in texts:
        stem = _identifier(text, "arg")
        name = f"{stem}_" if stem in _RESERVED or _LOOKS_RESERVED.fullmatch(stem) else stem
        count = 1
        while name in used:
            count += 1
            name = f"{stem}_{count}"
        used.add(name)
        names.append(name)
    return names


def _identifier(text: str, fallback: str) -> str:
    """Of its letters and digits. A Greek letter is spelt out, and others lose their accents."""
    spelt = re.sub("[α-ωΑ-Ω]", lambda letter: f"_{unicodedata.name(letter[0]).split()[-1].lower()}_", text)
    words = re.findall("[A-Za-z0-9]+", unicodedata.normalize("NFKD", spelt).encode("ascii", "ignore").decode())
    return "_".join(words if words and words[0][0].isalpha() else [fallback, *words])
