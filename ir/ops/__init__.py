"""The built-in ops, under HLO's names. Each file holds a family: signatures, shape rules, layout needs and meanings."""

# ruff: noqa: F401
from . import deferred
from .control import call, conditional, fusion, get_tuple_element, opt_barrier, parameter, tuple_, while_
from .convolution import convolution
from .deferred import dynamic_reshape, get_dimension_size, set_dimension_size
from .elementwise import (
    abs_,
    acos,
    acosh,
    add,
    add_products,
    and_,
    asin,
    asinh,
    atan2,
    atanh,
    cbrt,
    ceil,
    clamp,
    compare,
    complex_,
    convert,
    cosh,
    cosine,
    count_leading_zeros,
    divide,
    erf,
    exp2,
    exponential,
    exponential_minus_one,
    floor,
    fma,
    imag,
    is_finite,
    log,
    log2,
    log_plus_one,
    logistic,
    maximum,
    minimum,
    mulhi,
    multiply,
    negate,
    not_,
    or_,
    popcnt,
    power,
    real,
    reduce_precision,
    remainder,
    round_nearest_afz,
    round_nearest_even,
    rsqrt,
    select,
    shift_left,
    shift_right_arithmetic,
    shift_right_logical,
    sign,
    sine,
    sinh,
    sqrt,
    subtract,
    tan,
    tanh,
    xor,
)
from .feeds import after_all, infeed, outfeed
from .indexing import gather, scatter
from .linalg import cholesky, fft, triangular_solve
from .movement import (
    bitcast,
    bitcast_convert,
    broadcast,
    concatenate,
    constant,
    copy,
    dynamic_slice,
    dynamic_update_slice,
    elided_constant,
    iota,
    layout_constraint,
    pad,
    reshape,
    reverse,
    slice_,
    transpose,
)
from .opaque import annotate, opaque
from .products import dot, mapped_dot
from .random import rng, rng_bit_generator, rng_get_and_update_state, threefry
from .reductions import map_, reduce
from .sorting import partial_sort, sort, topk
from .tiled import tiled_bitcast
from .windows import reduce_window, select_and_scatter
