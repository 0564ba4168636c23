import torch

from records import BadInput, Draw, Record


def sample(draw: Draw) -> dict:
    levels, heads, points = draw.extent(2, 4, 4), draw.extent(2, 3, 6), draw.extent(2, 5, 4)
    shapes = [(draw.extent(3, 9, 24), draw.extent(2, 9, 24)) for _ in range(levels)]
    batch = draw.extent(1, 3, 2)
    depth = draw.extent(2, 40, 48) if draw.size == "tiny" or draw.choice(False, True) else draw.choice(16, 32, 112)
    samples = (batch, draw.count_up_to(3, 9, 300), heads, levels, points)
    # Odd multiples of 1/512 are exact in float32 when multiplied, and never on a pixel centre, where gradients jump.
    locations = (draw.uniform(-0.3, 1.3, *samples, 2).mul(256).floor() + 0.5) / 256
    return {
        "value": draw.normal(batch, sum(h * w for h, w in shapes), heads, depth),
        "spatial_shapes": torch.tensor(shapes),
        "sampling_locations": locations,
        "attention_weights": draw.normal(*samples),
    }


def problem(shapes, batch=1, queries=3, heads=2, depth=8, points=2, dtype=torch.float64, device="cpu"):
    samples = (batch, queries, heads, len(shapes), points)
    return {
        "value": torch.randn(batch, sum(h * w for h, w in shapes), heads, depth).to(device, dtype),
        "spatial_shapes": torch.tensor(shapes, dtype=torch.int64).view(-1, 2),
        "sampling_locations": (torch.randint(-64, 320, (*samples, 2)).add(0.5) / 256).to(device),
        "attention_weights": torch.randn(samples).to(device, dtype),
    }


def reference(value, spatial_shapes, sampling_locations, attention_weights):
    """Indexes the four corners of every sample."""
    batch, _, heads, _ = value.shape
    dtype = torch.promote_types(value.dtype, torch.promote_types(sampling_locations.dtype, attention_weights.dtype))
    value, locations, weights = (tensor.to(dtype) for tensor in (value, sampling_locations, attention_weights))
    with_zeros = torch.nn.functional.pad(value, (0, 0, 0, 0, 0, 1))  # its last pixel stands for all those outside
    height, width = spatial_shapes.long()[:, :1], spatial_shapes.long()[:, 1:]
    first = (height * width).cumsum(0) - height * width
    image, head = torch.arange(batch).view(-1, 1, 1, 1, 1), torch.arange(heads).view(-1, 1, 1)

    x, y = locations[..., 0] * width - 0.5, locations[..., 1] * height - 0.5
    x, y = (torch.where(position.isinf(), -2, position) for position in (x, y))
    total = 0
    for row, row_share in ((y.floor(), 1 - (y - y.floor())), (y.floor() + 1, y - y.floor())):
        for column, column_share in ((x.floor(), 1 - (x - x.floor())), (x.floor() + 1, x - x.floor())):
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            pixel = torch.where(inside, first + row * width + column, -1).long()
            total = total + with_zeros[image, pixel, head] * (weights * row_share * column_share).unsqueeze(-1)
    return total.sum((3, 4)).flatten(2)


def changed(name, function):
    return lambda arguments: {name: function(arguments[name])}


def doubled(name, dim):
    return changed(name, lambda tensor: torch.cat([tensor, tensor], dim))


def bad_shapes(label, function, message):
    return BadInput(label, changed("spatial_shapes", function), message, needs_values=True)


RECORDS = [
    Record(
        name="ms_deform_attn",
        schemas=(
            "mylib::ms_deform_attn(Tensor value, Tensor spatial_shapes, Tensor sampling_locations, "
            "Tensor attention_weights) -> Tensor",
            "mylib::_ms_deform_attn_backward(Tensor grad, Tensor value, Tensor spatial_shapes, "
            "Tensor sampling_locations, Tensor attention_weights) -> (Tensor, Tensor, Tensor)",
        ),
        sample=sample,
        reference=reference,
        data=("value", "attention_weights"),
        coordinates=("sampling_locations",),
        differentiable=("value", "sampling_locations", "attention_weights"),
        bad_inputs=(
            BadInput("value without heads", changed("value", lambda t: t.flatten(2)), r"value must have shape \[B, S"),
            BadInput("integer value", changed("value", torch.Tensor.long), "value must be float64"),
            BadInput("another batch", doubled("value", 0), "sampling_locations must have shape"),
            BadInput("other heads", doubled("value", 2), "sampling_locations must have shape"),
            BadInput("other levels", doubled("spatial_shapes", 0), "sampling_locations must have shape"),
            BadInput("boxes for locations", doubled("sampling_locations", 5), "sampling_locations must have shape"),
            BadInput("other points", doubled("attention_weights", 4), "attention_weights must have shape"),
            BadInput("long shapes", doubled("spatial_shapes", 1), "spatial_shapes must have shape"),
            BadInput("floating shapes", changed("spatial_shapes", torch.Tensor.float), "must be of an integer type"),
            BadInput("too few pixels", doubled("value", 1), "spatial_shapes must add up", needs_values=True),
            bad_shapes("too many pixels", lambda shapes: shapes + 1, "spatial_shapes must add up"),
            bad_shapes("products that wrap round", lambda shapes: shapes + 2**62, "spatial_shapes must add up"),
            bad_shapes("negative sides", torch.neg, "spatial_shapes must be positive"),
            bad_shapes("height 0", lambda shapes: shapes * torch.tensor([0, 1]), "spatial_shapes must be positive"),
        ),
    )
]
