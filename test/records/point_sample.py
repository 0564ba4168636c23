from torch.nn.functional import grid_sample

from mylib.ops._definition import definition_of
from records import BadInput, Draw, Record


def sample(draw: Draw) -> dict:
    images, count = draw.extent(2, 3, 3), draw.count_up_to(5, 300, 3000)
    # Odd multiples of 1/2048 are exact in float32 when multiplied, and off the pixel centres, where gradients jump.
    points = (draw.uniform(-0.3, 1.3, images, count, 2).mul(1024).floor() + 0.5) / 1024
    shape = (images, draw.extent(2, 7, 20), draw.extent(3, 9, 40), draw.extent(4, 9, 40))
    return {"input": draw.normal(*shape), "points": points}


def by_grid_sample(input, points):
    return grid_sample(input, 2 * points[:, :, None] - 1, align_corners=False)[..., 0]


def changed(name, function):
    return lambda arguments: {name: function(arguments[name])}


RECORDS = [
    Record(
        name="point_sample",
        schemas=(
            "mylib::point_sample(Tensor input, Tensor points) -> Tensor",
            "mylib::_point_sample_backward(Tensor grad, Tensor input, Tensor points, bool[2] needed) -> Tensor[]",
        ),
        sample=sample,
        reference=definition_of("point_sample"),
        data=("input",),
        coordinates=("points",),
        differentiable=("input", "points"),
        torchvision=by_grid_sample,
        bad_inputs=(
            BadInput("one image", changed("input", lambda t: t[0]), r"input must have shape \[N, C"),
            BadInput("integer input", changed("input", lambda t: t.long()), "input must be float64"),
            BadInput("width 0", changed("input", lambda t: t[..., :0]), "input must have a positive height and width"),
            BadInput("another batch", changed("points", lambda t: t.repeat(2, 1, 1)), "points must have shape"),
            BadInput("a grid", changed("points", lambda t: t[:, :, None]), r"points must have shape \[N, P"),
            BadInput("three coordinates", changed("points", lambda t: t[..., [0, 1, 1]]), "points must have shape"),
            BadInput("integer points", changed("points", lambda t: t.long()), "points must be float64"),
        ),
    )
]
