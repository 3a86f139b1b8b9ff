"""The number types that a code can stand for."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Scalar:
    """An unsigned integer, or a float of one sign bit, `exponent_bits` and a mantissa, with no infinity."""

    name: str
    bits: int
    exponent_bits: int = 0
    has_nan: bool = False  # all ones after the sign

    @property
    def is_float(self) -> bool:
        return self.exponent_bits > 0

    @property
    def mantissa_bits(self) -> int:
        return self.bits - 1 - self.exponent_bits

    @property
    def exponent_bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1

    @property
    def default_zero(self) -> int:
        """The zero point of a weight that stores none, which is also the code of 0."""
        return 0 if self.is_float else 1 << self.bits - 1

    @property
    def largest(self) -> float:
        """The largest value of a code, before any zero point."""
        return self.value((1 << self.bits - self.is_float) - 1 - self.has_nan)

    def value(self, code: int) -> float:
        if not self.is_float:
            return float(code)
        sign, magnitude = divmod(code, 1 << self.bits - 1)
        if self.has_nan and magnitude == (1 << self.bits - 1) - 1:
            return float("nan")
        exponent, mantissa = divmod(magnitude, 1 << self.mantissa_bits)
        significand = bool(exponent) + mantissa / (1 << self.mantissa_bits)
        return (-1.0) ** sign * significand * 2.0 ** (max(exponent, 1) - self.exponent_bias)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        """The float32 values of unpacked codes."""
        if not self.is_float:
            return codes.float()
        # Built on the device, since a CUDA graph cannot capture a copy from the host. A magnitude's bits, moved into a
        # float16, lack only the difference of the exponent biases.
        moved = torch.arange(1 << self.bits - 1, dtype=torch.int16, device=codes.device) << 10 - self.mantissa_bits
        magnitudes = moved.view(torch.float16).float() * 2.0 ** (15 - self.exponent_bias)
        if self.has_nan:
            magnitudes[-1:].fill_(torch.nan)
        return torch.cat([magnitudes, -magnitudes])[codes.int()]

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        """The uint8 codes nearest to finite float32 values, with ties to even."""
        if not self.is_float:
            return values.round().clamp_(0, self.largest).to(torch.int16).to(torch.uint8)
        # Adding a power of two whose last place is this type's spacing makes float32 do the rounding.
        dropped, lowest = 23 - self.mantissa_bits, 128 - self.exponent_bias
        sizes = values.abs().clamp_(max=self.largest)
        exponents = (sizes.view(torch.int32) >> 23).clamp_(min=lowest)
        steps = sizes.add_((exponents + dropped << 23).view(torch.float32)).view(torch.int32).bitwise_and_(0xFF)
        codes = steps.add_(exponents.sub_(lowest), alpha=1 << self.mantissa_bits).to(torch.uint8)
        return codes.add_(values.signbit().view(torch.uint8), alpha=1 << self.bits - 1)


INTEGERS = {bits: Scalar(f"int{bits}", bits) for bits in range(1, 9)}
E2M1 = Scalar("e2m1", 4, exponent_bits=2)
E4M3 = Scalar("e4m3", 8, exponent_bits=4, has_nan=True)
SCALARS = {scalar.name: scalar for scalar in (*INTEGERS.values(), E2M1, E4M3)}
