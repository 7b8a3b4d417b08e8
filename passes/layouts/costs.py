"""What the solver minimizes."""

COPIED_BYTE = 1 << 40  # in penalties: strided access only settles ties between equal numbers of copied bytes
UNKNOWN_TRIPS = 16  # a guess, for a loop whose trips cannot be counted
SMALL = 4096  # elements: 16 KiB of f32 stay in a first-level cache, so their strides cost nothing
STRIDED_ELEMENT = 4  # the penalty for reading an element through a stride, where reading it once more costs 1
