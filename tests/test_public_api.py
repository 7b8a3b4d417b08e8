"""Whatever is public stays for good, so public_api.txt lists it. A line there is never changed or removed, unless every
call that it allowed still works. To add names on purpose, run `python tests/test_public_api.py`.
"""

import dataclasses
import enum
import inspect
import pkgutil
import re
import typing
from pathlib import Path

import ml_dtypes
import numpy as np

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.frontend.graphs.numpy.indexing import At
from minormajor.frontend.graphs.numpy.methods import ArrayNode, ArrayTracer
from minormajor.frontend.graphs.optimizing.graph_passes import Graph
from minormajor.frontend.jit.executable import Executable
from minormajor.frontend.jit.jitted import Jitted
from minormajor.frontend.reports.rendering.text import Printable
from minormajor.ir.core.registry import Op
from minormajor.ir.signatures.specs import ArgDef, AttrDef
from minormajor.ir.support.errors import Location
from minormajor.ir.values.resources import Resource
from minormajor.passes.pipeline import PASSES
from minormajor.runtime.host.feeds import Infeed, Outfeed

LISTING = Path(__file__).with_name("public_api.txt")
NAMESPACES = {"mm": mm, "mnp": mnp, "lax": lax, "lax.linalg": lax.linalg, "mm.jax": mm.jax}
# What the passes and the back ends read on objects that users see too. The manual promises none of it.
INTERNAL = {
    Op: [
        *("builtin", "elementwise", "expand", "index_maps", "infer", "kernel", "layouts", "minor_axes"),
        *("region_attrs", "shape", "signature", "traits", "updates"),
    ],
    mm.Target: ["abilities"],
    Resource: ["parse", "serialize"],
}


def records(hint):
    """The classes that a report is made of, from its annotations."""
    for argument in typing.get_args(hint):
        yield from records(argument)
    if (dataclasses.is_dataclass(hint) or hasattr(hint, "_fields")) and hint not in (mm.Layout, Location):
        yield hint
        for name, field in typing.get_type_hints(hint).items():
            yield from () if name.startswith("_") else records(field)
    elif inspect.isclass(hint) and issubclass(hint, Printable):
        yield hint
        for _, member in inspect.getmembers(hint, lambda member: isinstance(member, property)):
            yield from records(typing.get_type_hints(member.fget)["return"])


def handed_out():
    """The classes whose objects users get, though they never name them."""
    kinds = Executable, Infeed, Outfeed, Jitted, At, Graph, Location, Op, ArgDef, AttrDef, Resource
    found = {kind.__name__: kind for kind in kinds} | {"Tracer": ArrayTracer, "Node": ArrayNode}
    for function in (mm.explain, mm.compare, mm.diagnose, mm.profile, mm.check):
        report = typing.get_type_hints(function)["return"]
        found |= {f"{function.__name__}.{kind.__name__}": kind for kind in records(report)}
    return found


def is_ours(value):
    return callable(value) and str(getattr(value, "__module__", "")).startswith("minormajor")


def signature(function, bound=False):
    """With no annotations, `self` or private parameters."""
    parameters = list(inspect.signature(function).parameters.values())[bound:]
    plain = [x.replace(annotation=x.empty) for x in parameters if not x.name.startswith("_")]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(plain)))


def members(name, kind):
    """Special methods count only where they add something that `object` lacks."""
    made = {mm.Error: [""], mm.Registry: []}
    names = {member for base in kind.__mro__ if is_ours(base) for member in vars(base)}
    names |= set(vars(kind(*made[kind]))) if kind in made else set()
    names |= {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for member in sorted(names.difference(INTERNAL.get(kind, ()))):
        value = inspect.getattr_static(kind, member, None)
        if not member.startswith("_"):
            is_method = inspect.isfunction(value) or isinstance(value, staticmethod | classmethod)
            yield f"{name}.{member}" + (
                signature(getattr(kind, member), inspect.isfunction(value)) if is_method else ""
            )
        elif member.endswith("__") and member not in (*vars(object), "__post_init__") and is_ours(value):
            yield f"{name}.{member}"


def describe(name, value):
    if inspect.isfunction(value):
        yield name + signature(value)
    elif isinstance(value, enum.EnumType):
        yield from (f"{name}.{member}" for member in value.__members__)
    elif inspect.isclass(value) and is_ours(value):
        yield name if value in (mm.Module, mm.Error) else name + signature(value)
        yield from members(name, value)
    else:
        yield name


def is_from_ml_dtypes(name):
    return name.startswith(("float", "bfloat", "int", "uint")) and hasattr(ml_dtypes, name)


def own_names(namespace):
    return sorted(dir(mm) if namespace is mm else namespace.__all__)


def listing():
    lines = [
        line
        for prefix, namespace in NAMESPACES.items()
        for name in own_names(namespace)
        if not is_from_ml_dtypes(name)
        for line in describe(f"{prefix}.{name}", getattr(namespace, name))
    ]
    lines += [line for name, kind in handed_out().items() for line in members(name, kind)]
    return lines + [f"pass {name}" for name in sorted(PASSES)]


def test_the_public_names_and_signatures_are_the_listed_ones():
    listed, found = set(LISTING.read_text(encoding="utf-8").splitlines()), set(listing())
    assert not sorted(listed - found), "these were promised"
    assert not sorted(found - listed), "these would be promised for good"


def test_mnp_names_the_types_of_the_installed_ml_dtypes():
    """They vary with its version, so the listing leaves them out."""
    names = [name for name in mnp.__all__ if is_from_ml_dtypes(name)]
    assert {"bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int2", "uint4"} <= set(names)
    assert all(np.dtype(getattr(mnp, name)) == getattr(ml_dtypes, name) for name in names)


def test_a_namespace_offers_its_public_names_and_jaxs_alone():
    """JAX's vary with its version, so the listing leaves them out."""
    for prefix, namespace in NAMESPACES.items():
        delegated = dir(pkgutil.resolve_name(f"jax.{prefix.replace('mnp', 'numpy')}")) if prefix[:2] != "mm" else ()
        assert set(dir(namespace)).difference(delegated) <= set(own_names(namespace)) <= set(dir(namespace))


def test_the_manual_names_all_of_them():
    """But for those that mirror JAX's."""
    titles = ("api", "layouts", "compare", "find-a-nan", "find-the-time", "literals-and-tensors")
    pages = (LISTING.parents[1] / "docs" / f"{title}.md" for title in titles)
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`+([^`]+)`+", text))))
    names = (re.match(r"[\w.]+", line)[0] for line in listing() if not line.startswith(("mnp.", "lax.", "pass ")))
    arrays = ("Tracer.", "Node.", "At.")
    assert not [x for x in names if not (x.endswith("__") or x.startswith(arrays) or x.rpartition(".")[2] in words)]


if __name__ == "__main__":
    LISTING.write_text("\n".join(listing()) + "\n", encoding="utf-8")
