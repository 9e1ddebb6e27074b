"""The cases of convolutions, pooling and resizing."""

from .pieces import fn, paired, same


def images(r, a, b, c):
    yield same("conv2d", r(a, b, b, c), r(5, b, 3, 3), padding=1)
    yield same(
        "conv2d",
        r(a, 2 * a, b + 4, c + 1),
        r(3 * a, 2, 3, 2),
        stride=(2, 3),
        padding=(0, 1),
        dilation=(2, 1),
        groups=a,
    )
    yield same("conv1d", r(a, 4, c), r(2 * b, 2, 3), stride=2, padding=2, dilation=2, groups=2)
    yield same(
        "conv_transpose2d", r(a, 4, b, c), r(4, a, 3, 4), stride=2, padding=1, output_padding=(1, 0), groups=2
    )
    yield same("conv_transpose2d", r(1, a, b, 3), r(a, 2, 2, 2), dilation=3, output_padding=2)
    yield same("max_pool_2d", r.tied(a, 2, b + 1, c + 1), theirs="max_pool2d", kernel_size=2)
    yield same("max_pool_2d", r.tied(a, 2, b, c) - 3, theirs="max_pool2d", kernel_size=3, stride=2, padding=1)
    yield same("avg_pool_2d", r(a, 2, b + 1, c + 1), theirs="avg_pool2d", kernel_size=2, stride=3)
    yield same(
        "avg_pool_2d",
        r(a, 2, b + 2, c + 2),
        theirs="avg_pool2d",
        kernel_size=(3, 2),
        stride=(2, 1),
        padding=1,
    )
    yield paired(
        "global_avg_pool", lambda g, x: g.global_avg_pool(x), lambda t, x: x.mean((2, 3)), r(a, 2, b, c)
    )
    yield paired(
        "upsample_2x",
        lambda g, x: g.upsample_2x(x),
        lambda t, x: fn(t).interpolate(x, scale_factor=2),
        r(a, 2, b, c),
    )


def volumes(r, a, b, c):
    options = {"stride": (2, 1, 2), "padding": (2, 0, 1), "dilation": (2, 1, 1), "groups": 2}
    yield same("conv3d", r(a, 4, b, 3, c), r(6, 2, 3, 2, 3), **options)
    yield same("conv_transpose3d", r(a, 4, b, 3, c), r(4, 3, 3, 2, 3), output_padding=(1, 0, 1), **options)
    options = {"kernel_size": (3, 2, 2), "stride": (2, 2, 1), "padding": (1, 0, 1)}
    yield same("max_pool_3d", r.tied(a, 2, b, 4, c) - 3, theirs="max_pool3d", **options)
    yield same("avg_pool_3d", r(a, 2, b + 2, 4, c + 1), theirs="avg_pool3d", **options)


def resizing(r, a, b, c):
    yield same("interpolate", r(a, 2, b, c), size=(4, 2 * c), mode="nearest-exact")
    yield same("interpolate", r(a, 2, 2, b, c), size=(3, 4, 5), mode="trilinear", align_corners=True)
    yield same("interpolate", r(a, 2, b, c), size=(11, 4), mode="bicubic", antialias=True)
    for kind, draw in (("avg", r), ("max", r.tied)):
        yield paired(
            f"adaptive_{kind}_pool",
            lambda g, x, kind=kind: getattr(g, f"adaptive_{kind}_pool")(x, (3, 4)),
            lambda t, x, kind=kind: getattr(fn(t), f"adaptive_{kind}_pool2d")(x, (3, 4)),
            draw(a, 2, b, c),
        )
    for mode, padding, corners in (("bilinear", "border", True), ("bicubic", "reflection", False)):
        options = {"mode": mode, "padding_mode": padding, "align_corners": corners}
        yield same("grid_sample", r(a, 3, b, c), r(a, 2, b, 2), **options)
    yield same("grid_sample", r(a, 4, 2, b, c), r(a, b, 2, 3, 3) * 0.7, align_corners=False)
    yield same("affine_grid", r(a, 2, 3), size=(a, 1, b, c), align_corners=False)
