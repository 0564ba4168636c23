import torch
from torch.nn.functional import grid_sample, interpolate, pad

from mylib.ops._definition import definition_of
from mylib.ops._mask_routes import mixed, tamed
from records import BadInput, Draw, Record
from records._route_reach import reach_in_doubt

ROUTE = "SymInt[]? via=None, SymInt[]? crop=None"
BACKWARD_ROUTE = "SymInt[] size, float? threshold, SymInt[]? via, SymInt[]? crop"


def map_size(draw: Draw) -> list[int]:
    return [draw.extent(3, 12, 48), draw.extent(4, 40, 80)]


def result_size(draw: Draw) -> list[int]:
    return [draw.extent(4, 24, 120), draw.extent(5, 90, 200)]


def route(draw: Draw, source: list[int]) -> dict:
    via, crop = draw.choice(None, result_size(draw)), None
    if draw.choice(False, True):
        starts = [draw.integer(0, side // 3) for side in via or source]
        crop = starts + [draw.integer(1, side - start) for side, start in zip(via or source, starts, strict=True)]
    return {"size": result_size(draw), "via": via, "crop": crop}


def resize_sample(draw: Draw) -> dict:
    source, threshold = map_size(draw), draw.choice(None, None, 0.0, -0.3)
    return {"logits": draw.normal(draw.count, *source), "threshold": threshold, **route(draw, source)}


def product(draw: Draw, source: list[int], size: list[int]) -> dict:
    depth = draw.extent(3, 35, 32)
    return {
        "prototypes": draw.normal(depth, *source),
        "coefficients": draw.normal(draw.count, depth) / depth**0.5,
        "boxes": draw.boxes(draw.count, *size),
    }


def assemble_sample(draw: Draw) -> dict:
    source, threshold = map_size(draw), draw.choice(None, None, 0.0, -0.3)
    way = route(draw, source)
    return {**product(draw, source, way["size"]), "threshold": threshold, **way}


def stability_sample(draw: Draw) -> dict:
    return resize_sample(draw) | {"threshold": draw.choice(0.0, 0.4), "offset": draw.choice(1.0, 0.25)}


def argmax_sample(draw: Draw) -> dict:
    source, classes = map_size(draw), draw.extent(3, 11, 40)
    return {"scores": draw.normal(draw.count_up_to(2, 3, 2), classes, *source), **route(draw, source)}


def paste_sample(draw: Draw) -> dict:
    side, size = draw.extent(4, 28, 28), result_size(draw)
    return {
        "masks": draw.uniform(0, 1, draw.count, side, side),
        "boxes": draw.boxes(draw.count, *size),
        "size": size,
        "threshold": draw.choice(None, None, None, 0.5, 0.3, 0.0),
        "aligned": draw.choice(False, True),
    }


def loss_sample(draw: Draw) -> dict:
    source = map_size(draw)
    targets = draw.uniform(0, 1, draw.count, *source)
    return {**product(draw, source, source), "targets": draw.choice(targets, targets.round())}


def plain_paste(masks, boxes, size, threshold=0.5, aligned=True):
    """The definition with positions in float64, which a box far larger than the image needs."""
    values = definition_of("paste_masks")(
        (masks if threshold is None else tamed(masks)).double(), boxes, size, None, aligned
    )
    return values if threshold is None else values >= torch.tensor(threshold, dtype=masks.dtype)


def paste_by_torch(masks, boxes, size, threshold, aligned):
    """grid_sample as detectron2 calls it; or a resize to each snapped box, which is then cut to the image."""
    height, width = size
    if aligned:
        x1, y1, x2, y2 = boxes.double()[:, :, None, None].unbind(1)
        x, y = (torch.arange(width) + 0.5 - x1) / (x2 - x1), (torch.arange(height)[:, None] + 0.5 - y1) / (y2 - y1)
        grid = torch.stack(torch.broadcast_tensors(x, y), 3) * 2 - 1
        values = grid_sample(masks.double()[:, None], grid, align_corners=False)[:, 0]
    else:
        from torchvision.models.detection.roi_heads import expand_boxes

        masks = masks.double()  # float32 positions are too coarse in a mask of hundreds of pixels
        values = masks.new_zeros(len(masks), height, width)
        for i, (x1, y1, x2, y2) in enumerate(
            expand_boxes(boxes, (masks.shape[2] + 2) / masks.shape[2]).long().tolist()
        ):
            if x1 < width and y1 < height and x2 >= 0 and y2 >= 0:  # paste_masks_in_image raises for the others
                part = interpolate(pad(masks[i], (1,) * 4)[None, None], (y2 - y1 + 1, x2 - x1 + 1), mode="bilinear")
                values[i] = pad(part[0, 0], (x1, width - x2 - 1, y1, height - y2 - 1))
    return values if threshold is None else values >= threshold


def rounding(magnitudes):
    """How far rounding can move a value whose terms have these magnitudes."""
    step = 1e-11 if magnitudes.dtype == torch.float64 else 1e-5
    return step * magnitudes + torch.finfo(torch.float32).tiny


def near(values, level, magnitudes):
    return (values - level).abs() <= rounding(magnitudes)


def magnitudes_on_route(maps, size, via, crop):
    """The blend of the sizes of each pixel's neighbours."""
    nearby = torch.max_pool2d(tamed(maps).nan_to_num(0).abs()[:, None], 3, 1, 1)[:, 0]
    return definition_of("resize_masks")(nearby, size, None, via, crop)


def resize_undecided(logits, size, threshold, via, crop):
    doubt = reach_in_doubt(logits, size, via, crop)
    if threshold is None:
        return doubt
    values = definition_of("resize_masks")(tamed(logits), size, None, via, crop)
    return near(values, threshold, magnitudes_on_route(logits, size, via, crop)) | doubt


def assemble_undecided(prototypes, coefficients, boxes, size, threshold, via, crop):
    dtype = torch.promote_types(prototypes.dtype, coefficients.dtype)
    terms = torch.einsum("nc,chw->nhw", coefficients.abs().to(dtype), prototypes.abs().to(dtype))
    in_box = definition_of("assemble_masks")(torch.ones(1, 1, 1), torch.ones(len(boxes), 1), boxes, size)
    doubt = reach_in_doubt(terms, size, via, crop)
    if threshold is not None:
        values = definition_of("resize_masks")(tamed(mixed(prototypes, coefficients)), size, None, via, crop)
        doubt |= near(values, threshold, magnitudes_on_route(terms, size, via, crop))
        overflows = torch.where(terms.isinf(), torch.nan, 0).to(dtype)  # the order of the sum decides what it gives
        doubt |= definition_of("resize_masks")(overflows, size, None, via, crop).isnan()
    return doubt & in_box


def stability_undecided(logits, size, threshold, offset, via, crop):
    """How far the score moves if the undecided pixels all fall one way, or all the other."""

    def counts(level):
        above, doubt = (
            definition_of("resize_masks")(logits, size, level, via, crop),
            resize_undecided(logits, size, level, via, crop),
        )
        return [pixels.sum((1, 2)) for pixels in (above & ~doubt, above, above | doubt)]

    (fewest, sure, most), (fewest_possible, possible, most_possible) = map(
        counts, (threshold + offset, threshold - offset)
    )
    score = (sure / possible).nan_to_num(0, 0)
    lowest = torch.where(fewest_possible > 0, fewest / most_possible, 0)
    highest = most / fewest_possible.clamp(min=1)
    return torch.maximum(score - lowest, highest - score) * (1 + 1e-5)


def argmax_undecided(scores, size, via, crop):
    maps, shape = scores.flatten(0, -3), (*scores.shape[:-2], *size)
    values = definition_of("resize_masks")(tamed(maps), size, None, via, crop).view(shape)
    slack = rounding(magnitudes_on_route(maps, size, via, crop).view(shape))
    rivals = values + slack >= (values - slack).amax(-3, keepdim=True)
    return (rivals.sum(-3) > 1) | reach_in_doubt(maps, size, via, crop).view(shape).any(-3)


def paste_undecided(masks, boxes, size, threshold, aligned):
    if threshold is None:
        return None
    masks = tamed(masks)
    values = plain_paste(masks, boxes, size, None, aligned)
    magnitudes = plain_paste(torch.where(masks.isnan(), 0, masks.abs()), boxes, size, None, aligned)
    reached = plain_paste(torch.ones_like(masks), boxes, size, None, aligned) > 0
    return near(values, threshold, magnitudes.to(masks.dtype)) & reached


def changed(name, function):
    return lambda arguments: {name: function(arguments[name])}


def bad_maps(name):
    return (
        BadInput("a flat map", changed(name, lambda t: t.flatten(1)), rf"{name} must have shape \["),
        BadInput("an integer map", changed(name, torch.Tensor.long), f"{name} must be float64"),
        BadInput("a map of height 0", changed(name, lambda t: t[..., :0, :]), f"{name} must have a height and a width"),
    )


BAD_SIZES = (
    BadInput("size 0", {"size": [0, 4]}, r"size must be \(height, width\)"),
    BadInput("three sizes", {"size": [4, 4, 4]}, r"size must be \(height, width\)"),
    BadInput("a huge size", {"size": [4, 2**40]}, "each from 1 to 16777216"),
    BadInput("hours of work", {"size": [2**24, 2**24]}, r"size must give at most 2\^38 pixels"),
)
BAD_ROUTES = (
    *BAD_SIZES,
    BadInput("a negative via", {"via": [4, -4]}, r"via must be \(height, width\)"),
    BadInput("a short crop", {"crop": [1, 1]}, "crop must be"),
    BadInput("an empty crop", {"crop": [0, 0, 0, 1]}, "crop must be"),
    BadInput("a crop before the map", {"via": [8, 8], "crop": [-1, 0, 4, 4]}, "crop must be"),
    BadInput("a crop beyond the map", {"via": [8, 8], "crop": [0, 5, 4, 4]}, r"a part of the \[8, 8\] map"),
)
BAD_BOXES = (
    BadInput("too few boxes", changed("boxes", lambda t: t[1:]), "boxes must have shape"),
    BadInput("short boxes", changed("boxes", lambda t: t[:, :3]), "boxes must have shape"),
    BadInput("bool boxes", changed("boxes", torch.Tensor.bool), "boxes must be float64"),
)
BAD_PRODUCTS = (
    *bad_maps("prototypes"),
    *BAD_BOXES,
    BadInput("other channels", changed("coefficients", lambda t: t.repeat(1, 2)), "coefficients must have shape"),
    BadInput("integer coefficients", changed("coefficients", torch.Tensor.long), "coefficients must be float64"),
)

RECORDS = [
    Record(
        name="resize_masks",
        schemas=(
            f"mylib::resize_masks(Tensor logits, SymInt[] size, float? threshold=0., {ROUTE}) -> Tensor",
            f"mylib::_resize_masks_backward(Tensor grad, Tensor logits, {BACKWARD_ROUTE}, bool[1] needed) -> Tensor[]",
        ),
        sample=resize_sample,
        reference=definition_of("resize_masks"),
        data=("logits",),
        differentiable=("logits",),
        undecided=resize_undecided,
        bad_inputs=(*bad_maps("logits"), *BAD_ROUTES),
    ),
    Record(
        name="assemble_masks",
        schemas=(
            "mylib::assemble_masks(Tensor prototypes, Tensor coefficients, Tensor boxes, SymInt[] size, "
            f"float? threshold=0., {ROUTE}) -> Tensor",
            "mylib::_assemble_masks_backward(Tensor grad, Tensor prototypes, Tensor coefficients, Tensor boxes, "
            f"{BACKWARD_ROUTE}, bool[2] needed) -> Tensor[]",
        ),
        sample=assemble_sample,
        reference=definition_of("assemble_masks"),
        data=("prototypes", "coefficients"),
        coordinates=("boxes",),
        differentiable=("prototypes", "coefficients"),
        undecided=assemble_undecided,
        bad_inputs=(*BAD_PRODUCTS, *BAD_ROUTES),
    ),
    Record(
        name="mask_stability",
        schemas=(
            "mylib::mask_stability(Tensor logits, SymInt[] size, float threshold=0., float offset=1., "
            f"{ROUTE}) -> Tensor",
        ),
        sample=stability_sample,
        reference=definition_of("mask_stability"),
        data=("logits",),
        undecided=stability_undecided,
        result_dtypes=lambda arguments: (torch.float32,),
        bad_inputs=(*bad_maps("logits"), *BAD_ROUTES),
    ),
    Record(
        name="resize_argmax",
        schemas=(f"mylib::resize_argmax(Tensor scores, SymInt[] size, {ROUTE}) -> Tensor",),
        sample=argmax_sample,
        reference=definition_of("resize_argmax"),
        data=("scores",),
        undecided=argmax_undecided,
        bad_inputs=(
            *bad_maps("scores"),
            *BAD_ROUTES,
            BadInput("no classes", changed("scores", lambda t: t[:, :0]), "scores must have from 1 to .* classes"),
        ),
    ),
    Record(
        name="paste_masks",
        schemas=(
            "mylib::paste_masks(Tensor masks, Tensor boxes, SymInt[] size, float? threshold=0.5, bool aligned=True) "
            "-> Tensor",
            "mylib::_paste_masks_backward(Tensor grad, Tensor masks, Tensor boxes, SymInt[] size, float? threshold, "
            "bool aligned, bool[1] needed) -> Tensor[]",
        ),
        sample=paste_sample,
        reference=plain_paste,
        data=("masks",),
        coordinates=("boxes",),
        differentiable=("masks",),
        undecided=paste_undecided,
        torchvision=paste_by_torch,
        bad_inputs=(*bad_maps("masks"), *BAD_BOXES, *BAD_SIZES),
    ),
    Record(
        name="assembled_mask_loss",
        schemas=(
            "mylib::assembled_mask_loss(Tensor prototypes, Tensor coefficients, Tensor boxes, Tensor targets) "
            "-> Tensor",
            "mylib::_assembled_mask_loss_backward(Tensor grad, Tensor prototypes, Tensor coefficients, Tensor boxes, "
            "Tensor targets, bool[2] needed) -> Tensor[]",
        ),
        sample=loss_sample,
        reference=definition_of("assembled_mask_loss"),
        data=("prototypes", "coefficients", "targets"),
        coordinates=("boxes",),
        differentiable=("prototypes", "coefficients"),
        result_dtypes=lambda arguments: (torch.promote_types(arguments["prototypes"].dtype, torch.float32),),
        bad_inputs=(
            *BAD_PRODUCTS,
            BadInput("other targets", changed("targets", lambda t: t.repeat(1, 2, 1)), "targets must have shape"),
            BadInput("complex targets", changed("targets", torch.Tensor.cfloat), "targets must be"),
        ),
    ),
]
