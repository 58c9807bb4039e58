"""Real and complex numbers whose arithmetic adds nodes to a program: the notation of the rules."""

import math
from typing import Any

import torch

from ..form.builder import Builder
from ..limits import Unsupported

Number = Any  # a Real or a Complex


class Real:
    """A scalar of any dtype. A Python number beside it takes that dtype."""

    __slots__ = ("b", "scalar")

    def __init__(self, b: Builder, scalar: int) -> None:
        self.b, self.scalar = b, scalar

    @property
    def dtype(self) -> Any:
        return self.b.dtypes[self.scalar]

    def lift(self, x: Any) -> Number:
        return x if isinstance(x, (Real, Complex)) else Real(self.b, self.b.constant(x, self.dtype))

    def to(self, dtype: torch.dtype) -> "Real":
        return Real(self.b, self.b.convert(self.scalar, dtype))

    def apply(self, name: str, *others: Any) -> "Real":
        """An elementwise op, of this number and others."""
        b = self.b
        rest = [x.scalar if type(x) is Real else b.constant(x, self.dtype) for x in others]
        return Real(b, b.apply(name, self.scalar, *rest))

    @property
    def value(self) -> Any:
        """Its value, if it is a constant."""
        return self.b.constants.get(self.scalar)

    @property
    def re(self) -> "Real":
        return self

    @property
    def im(self) -> Number:
        return self.lift(0)

    def __add__(self, y: Any) -> Number:
        return y + self if type(y) is Complex else self.apply("add", y)

    def __sub__(self, y: Any) -> Number:
        return Complex(self - y.re, -y.im) if type(y) is Complex else self.apply("sub", y)

    def __mul__(self, y: Any) -> Number:
        return y * self if type(y) is Complex else self.apply("mul", y)

    def __truediv__(self, y: Any) -> Number:
        return Complex(self, self.im) / y if type(y) is Complex else self.apply("div", y)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, y: float) -> Number:
        return self.lift(y) - self

    def __rtruediv__(self, y: float) -> Number:
        return self.lift(y) / self

    def __neg__(self) -> "Real":
        return self.apply("neg")

    def __abs__(self) -> "Real":
        return self.apply("abs")

    def __lt__(self, y: Any) -> "Real":
        return self.apply("lt", y)

    def __le__(self, y: Any) -> "Real":
        return self.apply("le", y)

    def __gt__(self, y: Any) -> Number:
        return self.lift(y) < self

    def __ge__(self, y: Any) -> Number:
        return self.lift(y) <= self

    # Of truth values, and of the bits of integers.

    def __and__(self, y: Any) -> "Real":
        return self.apply("and", y)

    def __or__(self, y: "Real") -> "Real":
        return self.apply("or", y)

    def __invert__(self) -> "Real":
        return self.apply("not")

    def __bool__(self) -> bool:
        raise TypeError("a rule cannot branch on a number; use `choose`")

    def choose(self, yes: Any, no: Any) -> Number:
        """At least one of the two must be a number of the program's, for its dtype."""
        like = yes if isinstance(yes, (Real, Complex)) else no
        yes, no = like.lift(yes), like.lift(no)
        if type(yes) is Complex or type(no) is Complex:
            return Complex(self.choose(yes.re, no.re), self.choose(yes.im, no.im))
        return self.apply("select", yes, no)

    def equals(self, y: Any) -> Number:
        return y.equals(self) if type(y) is Complex else self.apply("eq", y)

    def differs(self, y: Any) -> Number:
        return y.differs(self) if type(y) is Complex else self.apply("ne", y)

    def conj(self) -> "Real":
        return self

    def squared_modulus(self) -> Number:
        return self * self

    def sign(self) -> Number:
        return (self > 0).to(self.dtype) - (self < 0).to(self.dtype)

    def angle(self) -> Number:
        return self.differs(self).choose(self, (self < 0).choose(math.pi, self.lift(0)))


class Complex:
    __slots__ = ("im", "re")

    def __init__(self, re: Real, im: Real) -> None:
        self.re, self.im = re, im

    def lift(self, x: Any) -> Number:
        return self.re.lift(x)

    def to(self, dtype: torch.dtype) -> "Complex":
        """Given the dtype of its parts."""
        return Complex(self.re.to(dtype), self.im.to(dtype))

    def __add__(self, y: Any) -> "Complex":
        return (
            Complex(self.re + y.re, self.im + y.im) if type(y) is Complex else Complex(self.re + y, self.im)
        )

    def __sub__(self, y: Any) -> "Complex":
        return (
            Complex(self.re - y.re, self.im - y.im) if type(y) is Complex else Complex(self.re - y, self.im)
        )

    def __mul__(self, y: Any) -> "Complex":
        if type(y) is not Complex:
            return Complex(self.re * y, self.im * y)
        return Complex(self.re * y.re - self.im * y.im, self.re * y.im + self.im * y.re)

    def __truediv__(self, y: Any) -> "Complex":
        if type(y) is not Complex:
            return Complex(self.re / y, self.im / y)
        # Smith, "Algorithm 116: Complex division", 1962: no square is formed, so none overflows.
        wide = abs(y.im) <= abs(y.re)
        large, small = wide.choose(y.re, y.im), wide.choose(y.im, y.re)
        ratio = large.equals(0).choose(0, small / large)
        first, second = wide.choose(self.re, self.im), wide.choose(self.im, self.re)
        scale, across = large + small * ratio, second - first * ratio
        return Complex((first + second * ratio) / scale, wide.choose(across, -across) / scale)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, y: float) -> Number:
        return self.lift(y) - self

    def __rtruediv__(self, y: float) -> Number:
        return self.lift(y) / self

    def __neg__(self) -> "Complex":
        return Complex(-self.re, -self.im)

    def __abs__(self) -> Real:
        return self.re.apply("hypot", self.im)

    def equals(self, y: Any) -> Number:
        y = self.lift(y)
        return self.re.equals(y.re) & self.im.equals(y.im)

    def differs(self, y: Any) -> Number:
        y = self.lift(y)
        return self.re.differs(y.re) | self.im.differs(y.im)

    def conj(self) -> "Complex":
        return Complex(self.re, -self.im)

    def squared_modulus(self) -> Number:
        return self.re * self.re + self.im * self.im

    def sign(self) -> Number:
        return self.equals(0).choose(0, self / abs(self))

    def angle(self) -> Real:
        return self.im.apply("atan2", self.re)

    def apply(self, name: str, *others: Any) -> "Complex":
        """An elementary function. Rare arguments, where a formula overflows, are left to eager mode."""
        x, y = self.re, self.im
        if name == "exp":
            result = Complex(y.apply("cos"), y.apply("sin")) * x.apply("exp")
        elif name == "log":
            result = Complex(abs(self).apply("log"), self.angle())
        elif name == "sqrt":
            large = ((abs(x) + abs(self)) * 0.5).apply("sqrt")
            small = large.equals(0).choose(0, abs(y) / (large * 2))
            result = Complex((x < 0).choose(small, large), (x < 0).choose(large, small).apply("copysign", y))
        elif name in ("sinh", "cosh"):
            other = "cosh" if name == "sinh" else "sinh"
            result = Complex(x.apply(name) * y.apply("cos"), x.apply(other) * y.apply("sin"))
        elif name in ("sin", "cos"):
            result = Complex(-y, x).apply(name + "h")  # of i z
            return result if name == "cos" else Complex(result.im, -result.re)
        elif name in ("tan", "tanh"):
            result = self.apply(name.replace("tan", "sin")) / self.apply(name.replace("tan", "cos"))
        elif name == "pow":
            result = (self.apply("log") * others[0]).apply("exp")
        else:
            raise Unsupported(f"{name} of complex numbers is not supported")
        given = x.equals(x) & y.equals(y)
        x.b.guard((given & ~((abs(result.re) < math.inf) & (abs(result.im) < math.inf))).scalar)
        return result
