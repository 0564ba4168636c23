"""COCO's run-length encoding of binary masks.

The operators behind these functions hold the counts of all masks in one row, as uint8 characters or int64 lengths,
beside [N, 2] spans that say where each mask's counts start and end.
"""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from reprlib import repr as short_repr
from typing import Any

import torch
from torch import Tensor

from mylib.ops._definition import through_the_cpu

__all__ = ["decode_rle", "encode_rle"]


def encode_rle(masks: Tensor, compressed: bool = True) -> list[dict[str, Any]]:
    """Each mask as COCO's `{"size": [H, W], "counts": ...}`, equal to what pycocotools gives.

    Args:
        masks: [N, H, W], bool or of any other dtype with non-zero as set.
        compressed: give the counts as bytes of ASCII, which `.decode()` makes fit for JSON, and not as a list of ints.
    """
    counts, spans = torch.ops.mylib._encode_rle(masks, compressed)
    values = _bytes_of(counts) if compressed else counts.tolist()
    _, height, width = masks.shape
    return [{"size": [height, width], "counts": values[start:end]} for start, end in spans.tolist()]


def decode_rle(rles: Iterable[Mapping[str, Any]], size: Sequence[int] | None = None) -> Tensor:
    """The masks that COCO's run lengths stand for, as bool [N, H, W] on the CPU.

    Args:
        rles: dicts `{"size": [H, W], "counts": ...}` of one size, with counts as bytes, str or a list of ints.
        size: the (H, W) that all must have. It gives an empty list its shape, which is otherwise [0, 0, 0].

    Raises:
        ValueError: for counts that are malformed, negative or do not add up to H × W, for a size above 2³¹ pixels, and
            for more than 2³⁴ pixels in all.
    """
    if isinstance(rles, (Mapping, str, bytes)) or not isinstance(rles, Iterable):
        raise TypeError(f"decode_rle: rles must be a list of dicts, got {type(rles).__name__}; for one, pass [rle]")
    expected = None if size is None else _read_size(size, "size")
    parts = []
    for index, rle in enumerate(rles):
        if not isinstance(rle, (dict, Mapping)) or "size" not in rle or "counts" not in rle:  # dict is the quick test
            got = short_repr(rle) + ("; polygons are not read" if isinstance(rle, list) else "")
            raise ValueError(f"decode_rle: rles[{index}] must be a dict of size and counts, got {got}")
        if not isinstance(rle["size"], list) or rle["size"] != expected:
            own_size = _read_size(rle["size"], f"the size of rles[{index}]")
            expected = expected or own_size
            if own_size != expected:
                raise ValueError(f"decode_rle: all masks must have size {expected}, got {own_size} in rles[{index}]")
        parts.append(_read_counts(rle["counts"], index))

    compressed = any(isinstance(part, bytes) for part in parts)
    if compressed:
        parts = [part if isinstance(part, bytes) else _compress(part) for part in parts]
    buffer, dtype = bytearray().join(parts), torch.uint8 if compressed else torch.int64
    counts = torch.frombuffer(buffer, dtype=dtype) if buffer else torch.empty(0, dtype=dtype, device="cpu")
    bounds = torch.frombuffer(array("q", accumulate(map(len, parts), initial=0)), dtype=torch.int64)
    return torch.ops.mylib._decode_rle(counts, torch.stack([bounds[:-1], bounds[1:]], 1), expected or [0, 0])


def _bytes_of(characters: Tensor) -> bytes:
    buffer = bytearray(len(characters))
    if buffer:
        torch.frombuffer(buffer, dtype=torch.uint8).copy_(characters)
    return bytes(buffer)


def _integers(values: Any) -> "array[int] | None":
    """None unless `values` is a sequence of whole numbers that fit 64 bits. Some writers of JSON give 12 as 12.0."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Sequence) or isinstance(values, (str, bytes, bytearray)):
        return None
    with suppress(TypeError, OverflowError):
        return array("q", values)
    with suppress(TypeError, OverflowError):
        return array(
            "q", (int(value) if isinstance(value, float) and value.is_integer() else value for value in values)
        )
    return None


def _read_size(size: Any, name: str) -> list[int]:
    sides = _integers(size)
    if sides is None or len(sides) != 2:
        raise ValueError(f"decode_rle: {name} must be two 64-bit integers, [H, W], got {short_repr(size)}")
    return sides.tolist()


def _read_counts(counts: Any, index: int) -> "bytes | array[int]":
    if isinstance(counts, str):
        return counts.encode(errors="surrogatepass")  # the operator refuses what is not ASCII
    if isinstance(counts, (bytes, bytearray, memoryview)):
        return bytes(counts)
    lengths = _integers(counts)
    if lengths is None:
        expected = "bytes, str or a list of 64-bit integers"
        raise ValueError(f"decode_rle: the counts of rles[{index}] must be {expected}, got {short_repr(counts)}")
    return lengths


def _compress(lengths: Sequence[int]) -> bytes:
    """For a list among compressed counts, as a crowd is in COCO's files. csrc/cpu/masks/rle_format.h has the format."""
    text = bytearray()
    for run, length in enumerate(lengths):
        number = length - lengths[run - 2] if run > 2 else length
        while not -16 <= number < 16:
            text.append(ord("0") + 32 + number % 32)
            number //= 32
        text.append(ord("0") + number % 32)
    return bytes(text)


through_the_cpu("_encode_rle", vmap=None)
through_the_cpu("_decode_rle")


@torch.library.register_fake("mylib::_encode_rle")
def _encode_rle_fake(masks: Tensor, compressed: bool = True) -> tuple[Tensor, Tensor]:
    if masks.dim() != 3:
        raise ValueError(f"encode_rle: masks must have shape [N, H, W], got {list(masks.shape)}")
    # A meta tensor never gets data, so it has the upper bound: no run takes more characters than it has pixels.
    length = masks.numel() + masks.shape[0] if masks.is_meta else torch.library.get_ctx().new_dynamic_size()
    counts = masks.new_empty(length, dtype=torch.uint8 if compressed else torch.int64)
    return counts, masks.new_empty(masks.shape[0], 2, dtype=torch.int64)
