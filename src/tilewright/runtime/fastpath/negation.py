"""Finds the bit that marks a PyTorch tensor as lazily negated.

DLPack describes such a view as it does any other, and to ask `is_neg()` costs more than all else that the native path
does with a tensor. The bit's place is no promise of PyTorch's, so it is found by looking at tensors, and then checked.
"""

import ctypes
from typing import Any, NamedTuple

_WORD = 8
_SEARCHED_BYTES = 192  # less than the size of a `TensorImpl`


class NegationBit(NamedTuple):
    """A tensor's Python object points to its `TensorImpl`, which holds its set of dispatch keys."""

    pointer_offset: int
    keys_offset: int
    mask: int

    def is_set(self, tensor: Any) -> bool:
        return bool(_word_at(_word_at(id(tensor) + self.pointer_offset) + self.keys_offset) & self.mask)


def find_negation_bit(torch: Any) -> NegationBit | None:
    """None if this PyTorch lays its tensors out in some other way."""
    try:
        plain = torch.empty(2, device="cpu")
        negated = torch._neg_view(plain)
        plain_keys, negated_keys = (torch._C._dispatch_keys(each).raw_repr() for each in (plain, negated))
        pointer_offset = _offset_of(negated._cdata, id(negated), torch._C.TensorBase.__basicsize__)
        keys_offset = _offset_of(negated_keys, negated._cdata, _SEARCHED_BYTES)
        bit = NegationBit(pointer_offset, keys_offset, plain_keys ^ negated_keys)
        samples = plain, negated, negated[1:], torch._neg_view(negated), torch.nn.Parameter(plain)
        if any(_word_at(id(each) + pointer_offset) != each._cdata for each in samples):
            return None
        is_right = bit.mask.bit_count() == 1 and all(bit.is_set(each) == each.is_neg() for each in samples)
    except (AttributeError, LookupError, RuntimeError, TypeError):
        return None
    return bit if is_right else None


def _word_at(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _offset_of(word: int, start: int, size: int) -> int:
    for offset in range(0, size, _WORD):
        if _word_at(start + offset) == word:
            return offset
    raise LookupError(word)
