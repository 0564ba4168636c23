"""COCO's run-length encoding of binary masks.

The operators behind these functions hold the counts of all masks in one row, as uint8 characters or int64 lengths,
beside [N, 2] spans that say where each mask's counts start and end. Compressed counts usually take a quicker way to
and from them, as lines of text.
"""

import re
from array import array
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from reprlib import repr as short_repr
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.jit import is_tracing

from mylib.ops._definition import through_the_cpu
from mylib.ops._polygons import PolygonReader, as_list, as_tensor, spans_between

__all__ = ["decode_rle", "encode_rle"]


def encode_rle(masks: Tensor, compressed: bool = True) -> list[dict[str, Any]]:
    """Each mask as COCO's `{"size": [H, W], "counts": ...}`, equal to what pycocotools gives.

    Args:
        masks: [N, H, W], bool or of any other dtype with non-zero as set.
        compressed: give the counts as bytes of ASCII, which `.decode()` makes fit for JSON, and not as a list of ints.
    """
    parts: Sequence[Any]
    if compressed and not (is_compiling() or is_tracing()):  # A graph cannot hold a string.
        parts = torch.ops.mylib._encode_rle_lines(masks).encode().split()
    else:
        counts, spans = torch.ops.mylib._encode_rle(masks, compressed)
        values = bytes(counts.tolist()) if compressed else counts.tolist()
        parts = [values[start:end] for start, end in spans.tolist()]
    _, height, width = masks.shape
    return [{"size": [height, width], "counts": part} for part in parts]


def decode_rle(rles: Iterable[Mapping[str, Any] | Sequence[Any]], size: Sequence[int] | None = None) -> Tensor:
    """The masks that COCO's segmentations stand for, with pycocotools' pixels, as bool [N, H, W] on the CPU.

    Args:
        rles: for each mask, its run lengths or its polygons. Run lengths are a dict `{"size": [H, W], "counts": ...}`,
            with counts as bytes, str or a list of ints. Polygons are a list of flat lists of x and y.
        size: the (H, W) that all must have. Polygons need it. It gives an empty list its shape, which is otherwise
            [0, 0, 0].

    Raises:
        ValueError: for counts that are malformed, negative or do not add up to H × W, for a polygon with an odd count
            of numbers or one that is not finite, for a size above 2³¹ pixels, and for more than 2³⁴ pixels in all.
    """
    if type(rles) is not list and (isinstance(rles, (Mapping, str, bytes)) or not isinstance(rles, Iterable)):
        raise TypeError(f"decode_rle: rles must be a list of masks, got {type(rles).__name__}; for one, pass [rle]")
    expected = None if size is None else _read_size(size, "size")
    entries: list[Any] = list(rles)
    if not is_compiling() and (lines := _as_lines(entries)):
        return torch.ops.mylib._decode_rle_lines(lines, _common_size(entries[0]["size"], expected, 0))
    counts: dict[int, bytes | array[int]] = {}
    for index, rle in enumerate(entries):
        if isinstance(rle, (dict, Mapping)) and "size" in rle and "counts" in rle:  # dict is the quick test
            if not isinstance(rle["size"], list) or rle["size"] != expected:
                expected = _common_size(rle["size"], expected, index)
            counts[index] = _read_counts(rle["counts"], index)
        elif isinstance(as_list(rle), list):
            if size is None:
                raise ValueError(f"decode_rle: rles[{index}] holds polygons, which need the image's size=(H, W)")
            entries[index] = as_list(rle)
        else:
            kinds = "a dict of size and counts or a list of polygons, as an annotation's segmentation is"
            raise ValueError(f"decode_rle: rles[{index}] must be {kinds}, got {short_repr(rle)}")

    expected = expected or [0, 0]
    if len(counts) == len(entries):
        return _draw_runs(list(counts.values()), expected)
    polygons = PolygonReader()
    for index, entry in enumerate(entries):
        polygons.add([] if index in counts else entry)
    masks = polygons.draw(expected)
    if counts:
        places = list(counts)
        try:
            masks[places] = _draw_runs(list(counts.values()), expected)
        except ValueError as error:  # The operator counts only the entries that it was given.
            raise ValueError(re.sub(r"(?<=of mask )\d+", lambda n: str(places[int(n[0])]), str(error))) from None
    return masks


def _as_lines(entries: list[Any]) -> bytes | None:
    """The counts, if they are all compressed, of one type and for one size. Anything else needs a closer look."""
    if not entries or type(entries[0]) is not dict or type(size := entries[0].get("size")) is not list:
        return None
    try:
        texts = [rle["counts"] for rle in entries if rle["size"] == size]
        lines = b"\n".join(texts) if set(map(type, texts)) == {bytes} else "\n".join(texts).encode()
    except (LookupError, TypeError, ValueError):
        return None
    return lines if len(texts) == len(entries) == lines.count(b"\n") + 1 else None


def _draw_runs(parts: "list[bytes | array[int]]", size: list[int]) -> Tensor:
    compressed = any(isinstance(part, bytes) for part in parts)
    if compressed:
        parts = [part if isinstance(part, bytes) else _compress(part) for part in parts]
    counts = as_tensor(bytearray().join(parts), torch.uint8 if compressed else torch.int64)
    return torch.ops.mylib._decode_rle(counts, spans_between(array("q", accumulate(map(len, parts), initial=0))), size)


def _common_size(given: Any, expected: list[int] | None, index: int) -> list[int]:
    size = _read_size(given, f"the size of rles[{index}]")
    if expected not in (None, size):
        raise ValueError(f"decode_rle: all masks must have size {expected}, got {size} in rles[{index}]")
    return size


def _integers(values: Any) -> "array[int] | None":
    """None unless `values` is a sequence of whole numbers that fit 64 bits. Some writers of JSON give 12 as 12.0."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, (list, Sequence)) or isinstance(values, (str, bytes, bytearray)):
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
