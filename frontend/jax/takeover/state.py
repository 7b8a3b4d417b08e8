"""How the switch for the whole process stands."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass
class Switch:
    is_on: bool = False
    is_strict: bool = False
    was_turned: bool = False  # by the program, which then overrules the variable
    build: Callable[..., Any] | None = None  # how a report on a whole script compiles each program


switch = Switch()
