"""The computer that code is generated for: its instructions, its threads and its caches."""

from __future__ import annotations

from typing import NamedTuple

_BASELINE = ("64bit", "cmov", "cx8", "cx16", "fxsr", "mmx", "popcnt", "sahf", "sse", "sse2", "sse3", "ssse3")
_SSE4 = frozenset({*_BASELINE, "sse4.1", "sse4.2"})
_AFTER_AVX2 = ("avx512", "avx10", "amx", "evex", "avxn", "avxvnni", "avxifma")


class Machine(NamedTuple):
    triple: str
    model: str  # it only tunes the code: a virtual machine may lack features that its model's name implies
    features: frozenset[str]  # by LLVM's names: "avx512f", "avx2", "fma", "f16c", "neon"
    absent: frozenset[str] = frozenset()  # named outright, so that no feature above can imply one of these
    splits_vectors: bool = False  # code is written for 64 bytes, which LLVM cuts to the registers that there are
    threads: int = 1
    first_level_bytes: int = 1 << 15  # of each core's cache for data
    second_level_bytes: int = 1 << 20
    library: str = ""  # what starts each symbol of code for a C library, which has no Python. Empty for this process.
    has_lapack: bool = True  # a library that does only small solves goes without

    @property
    def identity(self) -> list[object]:
        """Its fields as plain data, which is the same in every process."""
        return [sorted(field) if isinstance(field, frozenset) else field for field in self]

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        if "avx512f" in self.features or self.splits_vectors:
            return 64
        return 32 if "avx2" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 32 if self.vector_bytes == 64 or "neon" in self.features else 16

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features or not self.is_x86

    def masks_loads_of(self, itemsize: int) -> bool:
        """If not, LLVM writes a branch for each lane."""
        return ("avx" if itemsize >= 4 else "avx512bw") in self.features

    def held_to(self, level: str | None) -> Machine:
        """As another x86 CPU would be, for "sse4", "avx2" or "avx512". Anything else leaves it as it is.

        No level adds a feature. Without AVX-512, the last gives that CPU's loops and tiles, but not its instructions.
        """
        if level == "avx512":
            return self._replace(splits_vectors=self.is_x86 and "avx512f" not in self.features)
        if level == "avx2":
            kept = frozenset(name for name in self.features if not name.startswith(_AFTER_AVX2))
        else:
            kept = self.features & _SSE4 if level == "sse4" and self.is_x86 else self.features
        return self._replace(features=kept, absent=self.absent | (self.features - kept), splits_vectors=False)


ANY_MACHINE = Machine("", "", frozenset())  # for a target that generates no code
