"""Tests of values, boolean logic and operations on bits. None has a gradient."""

from __future__ import annotations

import numpy as np

from ipusim.ops.elementwise import Predicate, Ufunc


class GreaterOrEqual(Predicate):
    ufunc = np.greater_equal
    formula = staticmethod(lambda a, b: a.compared(">=", b).choose(1, 0))


class LessOrEqual(Predicate):
    ufunc = np.less_equal
    formula = staticmethod(lambda a, b: a.compared("<=", b).choose(1, 0))


class IsNaN(Predicate):
    ufunc = np.isnan


class IsInf(Predicate):
    ufunc = np.isinf


class IsFinite(Predicate):
    ufunc = np.isfinite


class And(Predicate):
    ufunc = np.logical_and
    formula = staticmethod(lambda a, b: a.is_zero().choose(0, b.is_zero().choose(0, 1)))


class Or(Predicate):
    ufunc = np.logical_or
    formula = staticmethod(lambda a, b: a.is_zero().choose(b.is_zero().choose(0, 1), 1))


class Xor(Predicate):
    ufunc = np.logical_xor


class Not(Predicate):
    ufunc = np.logical_not
    formula = staticmethod(lambda x: x.is_zero().choose(1, 0))


class Bitwise(Ufunc, abstract=True):
    operands = "integer"
    differentiable = False


class BitwiseAnd(Bitwise):
    ufunc = np.bitwise_and


class BitwiseOr(Bitwise):
    ufunc = np.bitwise_or


class BitwiseXor(Bitwise):
    ufunc = np.bitwise_xor


class BitwiseNot(Bitwise):
    ufunc = np.invert


class ShiftLeft(Bitwise):
    ufunc = np.left_shift


class ShiftRight(Bitwise):
    ufunc = np.right_shift
