"""Dots and convolutions that are too large for the loop emitter."""


def emit(launcher, x, operands, results):
    return False
