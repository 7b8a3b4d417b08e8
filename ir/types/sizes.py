"""Symbolic sizes: polynomials in the sizes that vary, which stand in `Shape.dims` while a module is being padded.

No user sees one. They let the code that was written for known sizes run once for all sizes:

- Arithmetic gives another `Size`, or an int where the variables cancel.
- `<` and the like are proven from the variables' ranges. Failing that, the example sizes decide, and the answer is kept
  as a *guard*, which any other sizes must pass too.
- `==` is true only of equal polynomials, so code that tests for a special case takes its general path.
"""

from __future__ import annotations

import abc
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ..support.errors import Unsupported

MAX_SIZE = 2**31 - 1  # a size that varies is an s32


@dataclass(eq=False)
class Assumptions:
    """What the comparisons of some variables have taken for granted."""

    guards: dict[Size, None] = field(default_factory=dict)  # none of them may be negative
    differences: list[Size] = field(default_factory=list)  # of the sizes that `==` has told apart, the latest last


@dataclass(frozen=True, eq=False)
class SizeVariable:
    name: str
    low: int
    high: int
    example: int | None  # None if only a run can tell
    assumptions: Assumptions

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Division:
    """Python's `//` or `%`, by a positive divisor."""

    symbol: str
    dividend: Any
    divisor: Any

    def __str__(self) -> str:
        return f"({_factor_text(self.dividend)} {self.symbol} {_factor_text(self.divisor)})"


Monomial = tuple[SizeVariable | Division, ...]  # sorted by their text
Capacities = Mapping[SizeVariable, int]  # upper limits that replace the variables' own


def _on_sizes(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Beside a tracer, the tracer's operator takes over."""
    return lambda self, other: method(self, other) if isinstance(other, int | Size) else NotImplemented


class Size:
    """`terms` holds each monomial's coefficient: `2*n*m + 3` is `{(m, n): 2, (): 3}`."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    @staticmethod
    def of(factor: SizeVariable | Division) -> Size:
        return Size({(factor,): 1})

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        terms = sorted(self.terms.items(), key=lambda term: _degree(term[0]), reverse=True)
        texts = ["*".join(map(str, [count] * (count != 1 or not factors) + list(factors))) for factors, count in terms]
        return " + ".join(texts).replace("+ -", "- ").replace("- 1*", "- ").replace("-1*", "-")

    def __index__(self) -> NoReturn:
        raise Unsupported("this op needs a size as a plain number")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, int | Size):
            return NotImplemented
        difference = self - other
        if isinstance(difference, Size):
            assumptions_of(difference).differences.append(difference)
            return False
        return difference == 0

    __add__ = __radd__ = _on_sizes(lambda a, b: _summed([*_terms(a).items(), *_terms(b).items()]))
    __sub__ = _on_sizes(lambda a, b: a + -b)
    __rsub__ = _on_sizes(lambda a, b: b + -a)
    __mul__ = __rmul__ = _on_sizes(lambda a, b: _product(a, b))
    __floordiv__ = _on_sizes(lambda a, b: _divided(a, b)[0])
    __rfloordiv__ = _on_sizes(lambda a, b: _divided(b, a)[0])
    __mod__ = _on_sizes(lambda a, b: _divided(a, b)[1])
    __rmod__ = _on_sizes(lambda a, b: _divided(b, a)[1])
    __ge__ = _on_sizes(lambda a, b: _is_not_negative(a - b))
    __gt__ = _on_sizes(lambda a, b: _is_not_negative(a - b - 1))
    __le__ = _on_sizes(lambda a, b: _is_not_negative(b - a))
    __lt__ = _on_sizes(lambda a, b: _is_not_negative(b - a - 1))

    def __neg__(self) -> Size:
        return Size({factors: -count for factors, count in self.terms.items()})


def _terms(size: Any) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Size) else {(): size}


def _degree(factors: Monomial) -> tuple[int, list[str]]:
    return len(factors), list(map(str, factors))


def _factor_text(size: Any) -> str:
    return f"({size})" if len(_terms(size)) > 1 else str(size)


def _summed(terms: list[tuple[Monomial, int]]) -> Any:
    totals: dict[Monomial, int] = {}
    for factors, count in terms:
        totals[factors] = totals.get(factors, 0) + count
    totals = {factors: count for factors, count in totals.items() if count}
    return Size(totals) if totals.keys() - {()} else totals.get((), 0)


def _product(a: Any, b: Any) -> Any:
    pairs = itertools.product(_terms(a).items(), _terms(b).items())
    return _summed([(tuple(sorted(x + y, key=str)), m * n) for (x, m), (y, n) in pairs])


def _divided(dividend: Any, divisor: Any) -> tuple[Any, Any]:
    """As `divmod`. What divides exactly is taken out, so `(4*n + m + 5) // 2` is `2*n + 2 + (m + 1) // 2`."""
    if divisor < 1:
        quotient, rest = _divided(-dividend, -divisor) if divisor < 0 else _refuse_zero()
        return quotient, -rest
    leading, scale = max(_terms(divisor).items(), key=lambda term: _degree(term[0]))
    quotient, rest = 0, dividend
    while term := next(_multiples(rest, leading, scale), None):
        quotient += _summed([term])
        rest = dividend - quotient * divisor
    if isinstance(rest, int) and (isinstance(divisor, int) or not rest):
        return quotient, rest
    return quotient + Size.of(Division("//", rest, divisor)), Size.of(Division("%", rest, divisor))


def _refuse_zero() -> NoReturn:
    raise Unsupported("a size is divided by 0")


def _multiples(size: Any, leading: Monomial, scale: int) -> Iterator[tuple[Monomial, int]]:
    """The quotient of each term that `scale * leading` divides. That of a constant term is rounded down."""
    for factors, count in _terms(size).items():
        rest = list(factors)
        for factor in leading:
            if factor in rest:
                rest.remove(factor)
        if len(rest) == len(factors) - len(leading) and count // scale and not (factors and count % scale):
            yield tuple(rest), count // scale


def variables_in(size: Any) -> Iterator[SizeVariable]:
    for factor in itertools.chain.from_iterable(_terms(size)):
        if isinstance(factor, SizeVariable):
            yield factor
        else:
            yield from itertools.chain(variables_in(factor.dividend), variables_in(factor.divisor))


def assumptions_of(size: Size) -> Assumptions:
    return next(variables_in(size)).assumptions


def evaluated(size: Any, values: Mapping[SizeVariable, Any]) -> Any:
    """With a value for each variable: an int, or anything else that has `+`, `*`, `//` and `%`."""
    if not isinstance(size, Size):
        return size

    def value_of(factor: SizeVariable | Division) -> Any:
        if isinstance(factor, SizeVariable):
            return values[factor]
        divide = operator.floordiv if factor.symbol == "//" else operator.mod
        return divide(evaluated(factor.dividend, values), evaluated(factor.divisor, values))

    terms = ([*map(value_of, factors), *[count] * (count != 1 or not factors)] for factors, count in size.terms.items())
    return functools.reduce(operator.add, (functools.reduce(operator.mul, term) for term in terms))


class SizeArithmetic(abc.ABC):
    """A value for `evaluated`, in generated code whose division rounds toward zero. A divisor is positive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @abc.abstractmethod
    def combined(self, name: str, a: Any, b: Any) -> Any:
        """The "add", "multiply", "divide" or "remainder" of two values, one of which may be an int."""

    def _apply(self, name: str, *operands: Any) -> Any:
        return type(self)(self.combined(name, *(x if isinstance(x, int) else x.value for x in operands)))

    def _modulo(self, a: Any, b: Any) -> Any:
        return self._apply("remainder", self._apply("remainder", a, b) + b, b)

    def _floored(self, a: Any, b: Any) -> Any:
        return self._apply("divide", self._modulo(a, b) * -1 + a, b)

    def __add__(self, other: Any) -> Any:
        return self._apply("add", self, other)

    def __mul__(self, other: Any) -> Any:
        return self._apply("multiply", self, other)

    def __rmod__(self, other: int) -> Any:
        return self._modulo(other, self)

    def __rfloordiv__(self, other: int) -> Any:
        return self._floored(other, self)

    def __mod__(self, other: Any) -> Any:
        return self._modulo(self, other)

    def __floordiv__(self, other: Any) -> Any:
        return self._floored(self, other)

    __radd__ = __add__


def example_of(size: Any) -> int | None:
    examples = {variable: variable.example for variable in variables_in(size)}
    return None if None in examples.values() else evaluated(size, examples)


def limits_of(size: Any, capacities: Capacities | None = None) -> tuple[int, int]:
    """The least and the most that it can be, by interval arithmetic."""
    (low, high), (other_low, other_high) = (_interval(x, capacities) for x in (size, _by_remainders(size)))
    return max(low, other_low), min(high, other_high)


def _by_remainders(size: Any) -> Any:
    """With `a - a % k` for `k * (a // k)`, so that `a` can cancel."""
    for factors, count in _terms(size).items():
        match factors:
            case (Division("//", a, int(k)),) if count % k == 0:
                size += count // k * (a - Size.of(Division("%", a, k))) - Size({factors: count})
    return size


def _interval(size: Any, capacities: Capacities | None) -> tuple[int, int]:
    low = high = 0
    for factors, count in _terms(size).items():
        ends = [count * math.prod(end) for end in itertools.product(*(_range_of(x, capacities) for x in factors))]
        low += min(ends)
        high += max(ends)
    return low, high


def _range_of(factor: SizeVariable | Division, capacities: Capacities | None) -> tuple[int, int]:
    if isinstance(factor, SizeVariable):
        return factor.low, (capacities or {}).get(factor, factor.high)
    divisors = [max(end, 1) for end in limits_of(factor.divisor, capacities)]
    if factor.symbol == "%":
        return 0, divisors[1] - 1
    ends = [end // divisor for end in limits_of(factor.dividend, capacities) for divisor in divisors]
    return min(ends), max(ends)


def _is_not_negative(size: Any) -> bool:
    low, high = limits_of(size)
    if low >= 0 or high < 0:
        return low >= 0
    example = example_of(size)
    if example is None:
        raise Unsupported("this op depends on how large a size is that only a run can tell")
    assumptions_of(size).guards[size if example >= 0 else -1 - size] = None
    return example >= 0


def larger(a: Any, b: Any) -> Any:
    """As `max`, which would need a guard to tell `n` from 1 even where `n >= 1` is known."""
    if not isinstance(a - b, Size):
        return a if a >= b else b
    return b if limits_of(b - a)[0] >= 0 or a < b else a


def smaller(a: Any, b: Any) -> Any:
    return -larger(-a, -b)


def as_size(value: Any) -> Any:
    """As `operator.index`, but a symbolic size stays."""
    return value if type(value) is Size else operator.index(value)


def affine_form(size: Any) -> tuple[SizeVariable, int, int] | None:
    """(variable, factor, offset), if it is `factor * variable + offset`."""
    terms = dict(_terms(size))
    offset = terms.pop((), 0)
    match list(terms.items()):
        case [((SizeVariable() as variable,), factor)]:
            return variable, factor, offset
    return None
