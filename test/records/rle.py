"""The operators behind encode_rle and decode_rle. The references follow COCO's format one number at a time."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from records import BadInput, Draw, Record
from records._binary_masks import bad_mask_inputs, mask_size, random_masks


def lengths_of(mask: Tensor) -> list[int]:
    _, lengths = torch.cat([torch.tensor([False]), mask.bool().T.flatten()]).unique_consecutive(return_counts=True)
    return [int(lengths[0]) - 1, *lengths[1:].tolist()]


def text_of(lengths: list[int]) -> list[int]:
    text = []
    for run, length in enumerate(lengths):
        number = length - lengths[run - 2] if run > 2 else length
        digits = max(number, ~number).bit_length() // 5 + 1
        text += [48 + (number >> 5 * digit & 31) + 32 * (digit < digits - 1) for digit in range(digits)]
    return text


def lengths_in(text: list[int]) -> list[int]:
    lengths, digits = [], []
    for code in text:
        assert 48 <= code < 112
        digits.append((code - 48) % 32)
        if code < 80:
            number = sum(digit * 32**place for place, digit in enumerate(digits)) - digits[-1] // 16 * 32 ** len(digits)
            lengths.append(number + lengths[-2] if len(lengths) > 2 else number)
            digits = []
    assert not digits
    return lengths


def plain_encode(masks: Tensor, compressed: bool = True) -> tuple[Tensor, Tensor]:
    parts = [text_of(lengths_of(mask)) if compressed else lengths_of(mask) for mask in masks]
    counts = torch.tensor([value for part in parts for value in part], dtype=torch.uint8 if compressed else torch.int64)
    return counts, torch.tensor(list(pairwise(accumulate(map(len, parts), initial=0))), dtype=torch.int64).view(-1, 2)


def plain_decode(counts: Tensor, spans: Tensor, size: list[int]) -> Tensor:
    masks = torch.empty(len(spans), *size, dtype=torch.bool)
    for mask, (start, end) in zip(masks, spans.tolist(), strict=True):
        part = counts[start:end].tolist()
        lengths = torch.tensor(lengths_in(part) if counts.dtype == torch.uint8 else part, dtype=torch.int64)
        mask.T[:] = (torch.arange(len(lengths)) % 2).repeat_interleave(lengths).view(size[1], size[0])
    return masks


def encode_sample(draw: Draw) -> dict:
    return {"masks": random_masks(draw, draw.count, mask_size(draw)), "compressed": draw.choice(True, False)}


def decode_sample(draw: Draw) -> dict:
    size, stored = mask_size(draw), 4
    counts, spans = plain_encode(random_masks(draw, stored, size), draw.choice(True, False))
    return {"counts": counts, "spans": spans[draw.indices(stored, draw.count)], "size": list(size)}


def one_mask(counts: bytes | list[int]) -> dict:
    dtype = torch.uint8 if isinstance(counts, bytes) else torch.int64
    return {
        "counts": torch.tensor(list(counts), dtype=dtype),
        "spans": torch.tensor([[0, len(counts)]]),
        "size": [2, 3],
    }


RECORDS = [
    Record(
        name="_encode_rle",
        schemas=(
            "mylib::_encode_rle(Tensor masks, bool compressed=True) -> (Tensor counts, Tensor spans)",
            "mylib::_encode_rle_lines(Tensor masks) -> str",
        ),
        sample=encode_sample,
        reference=plain_encode,
        discrete=("masks",),
        bad_inputs=bad_mask_inputs("masks"),
        data_dependent_shape=True,
    ),
    Record(
        name="_decode_rle",
        schemas=(
            "mylib::_decode_rle(Tensor counts, Tensor spans, SymInt[2] size) -> Tensor",
            "mylib::_decode_rle_lines(str text, SymInt[2] size) -> Tensor",
        ),
        sample=decode_sample,
        reference=plain_decode,
        bad_inputs=(
            BadInput("floating counts", lambda a: {"counts": a["counts"].float()}, "counts must be uint8 .* got Float"),
            BadInput("rows of counts", lambda a: {"counts": a["counts"][None]}, r"counts must have shape \[L\]"),
            BadInput("only starts", lambda a: {"spans": a["spans"][:, :1]}, r"spans must have shape \[5, 2\]"),
            BadInput("int32 spans", lambda a: {"spans": a["spans"].int()}, "spans must be int64, got Int"),
            BadInput("negative size", {"size": [-2, -3]}, r"size must not be negative, got \[-2, -3\]"),
            BadInput("huge size", {"size": [2**32, 2**32]}, "size must be at most 2147483648 pixels"),
            BadInput("span past the end", lambda a: {"spans": a["spans"] + 10**6}, r"spans\[0\] must be a range", True),
            BadInput("too few pixels", one_mask([1, 4]), "must add up to 2 x 3 = 6, got 5", True),
            BadInput("unfinished number", one_mask(b"6P"), "end in the middle of a number", True),
        ),
    ),
]
