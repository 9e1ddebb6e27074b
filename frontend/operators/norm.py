"""Normalisation. `weight` and `bias` are optional everywhere."""

from typing import TYPE_CHECKING

from ...ir.types import Shape, show
from ..arguments import as_int, as_real, need
from ..recorder import Recorder, operator
from ..sizes import Dims, Size
from ..tensor import Operand, Tensor
from .reduce import count_along

if TYPE_CHECKING:
    from ..graph import Graph


def _floor(eps: float | Tensor) -> float | Tensor:
    """A tensor is an importer's, whose source may allow any value."""
    return eps if isinstance(eps, Tensor) else as_real(eps, "eps", 0)


class Norm(Recorder):
    def _moments(self: "Graph", x: Tensor, axes: Shape) -> tuple[Tensor, Tensor, Tensor]:
        """The mean over `axes`, the same with no gradient, and the variance."""
        mean = self.mean(x, axes, True)
        # The variance is E[(x - c)^2] - (mean - c)^2 for any constant c. Differentiated in that form at
        # c = mean, neither of the two backward sums needs the other, and one sweep makes both.
        fixed = self.stop_gradient(mean)
        squares = self.mean((x - fixed) ** 2, axes, True)
        return mean, fixed, self._emit("surrogate", squares, squares - (mean - fixed) ** 2)

    def _standardised(self: "Graph", x: Tensor, axes: Shape, eps: float) -> Tensor:
        mean, _, variance = self._moments(x, axes)
        return (x - mean) * self.rsqrt(variance + _floor(eps))

    def _laid_along(self, given: Operand, x: Tensor, shape: Dims, trailing: int) -> Tensor:
        given = self._float(given)
        need(given.shape == shape, f"parameters of shape {show(shape)} for {x._type}", given)
        return self._reshape(given, shape + (1,) * trailing)

    def _affine(self, x: Tensor, weight: Operand, bias: Operand, shape: Dims, trailing: int = 0) -> Tensor:
        if weight is not None:
            x = x * self._laid_along(weight, x, shape, trailing)
        return x if bias is None else x + self._laid_along(bias, x, shape, trailing)

    def _feature_axes(self, x: Tensor, *parameters: Operand) -> Shape:
        rank = len(x.shape)
        need(rank > 0, "a tensor with axes", x)
        count = next((len(self._tensor(each).shape) for each in parameters if each is not None), 1)
        return tuple(range(max(rank - max(count, 1), 0), rank))

    @operator
    def layer_norm(
        self: "Graph", x: Operand, weight: Operand = None, bias: Operand = None, eps: float = 1e-5
    ) -> Tensor:
        """Mean 0 and variance 1 over the last axis, or over as many last axes as `weight` has."""
        x = self._float(x)
        axes = self._feature_axes(x, weight, bias)
        return self._affine(self._standardised(x, axes, eps), weight, bias, x.shape[axes[0] :])

    @operator
    def rms_norm(self: "Graph", x: Operand, weight: Operand = None, eps: float = 2.0**-23) -> Tensor:
        """`x * rsqrt(mean(x * x) + eps) * weight`, over the same axes as `layer_norm`."""
        x = self._float(x)
        axes = self._feature_axes(x, weight)
        scale = self.rsqrt(self.mean(x * x, axes, True) + _floor(eps))
        return self._affine(x * scale, weight, None, x.shape[axes[0] :])

    @operator
    def group_norm(
        self: "Graph",
        x: Operand,
        groups: int,
        weight: Operand = None,
        bias: Operand = None,
        eps: float = 1e-5,
    ) -> Tensor:
        """Normalises each sample of [batch, channels, ...] over each of `groups` runs of its channels."""
        x, groups = self._float(x), as_int(groups, "groups", 1)
        fits = len(x.shape) >= 2 and x.shape[1] % groups == 0
        need(fits, f"[batch, channels, ...] with channels that divide into {groups} groups", x)
        # Channels keep axes of their own, so that they can lie last in memory.
        grouped = self._reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
        normal = self._reshape(self._standardised(grouped, tuple(range(2, len(grouped.shape))), eps), x.shape)
        return self._affine(normal, weight, bias, x.shape[1:2], len(x.shape) - 2)

    def _read_state(self, parameter: Tensor) -> Tensor:
        return self._node("read_state", (parameter,), parameter._type, name=parameter._attrs["name"])

    def _write_state(self, result: Tensor, parameter: Tensor, new: Tensor) -> Tensor:
        return self._node("write_state", (result, new), result._type, name=parameter._attrs["name"])

    @operator
    def batch_norm(
        self: "Graph",
        x: Operand,
        weight: Operand = None,
        bias: Operand = None,
        running_mean: Tensor | None = None,
        running_var: Tensor | None = None,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        """Normalises each channel of [batch, channels, ...] over all other axes.

        The running statistics are parameters with `trainable=False`. Training uses the batch's statistics
        and moves the running ones towards them by `momentum`; evaluation uses the running ones. Without
        them, both modes use the batch's.
        """
        x, momentum = self._float(x), as_real(momentum, "momentum", 0, 1)
        need(len(x.shape) >= 2, "[batch, channels, ...]", x)
        axes, layout = (0, *range(2, len(x.shape))), (x.shape[1:2], len(x.shape) - 2)
        mean, fixed, variance = self._moments(x, axes)
        # All else is per channel, so the backward pass needs only two sums over x. The second term is zero
        # but for its gradient and the bias.
        scale = self._affine(self.rsqrt(variance + _floor(eps)), weight, None, *layout)
        normal = (x - fixed) * scale + self._affine((fixed - mean) * scale, None, bias, *layout)
        if running_mean is not None or running_var is not None:
            running = [self._running_statistic(running_mean), self._running_statistic(running_var)]
            centre, spread = (self._laid_along(each, x, *layout) for each in running)
            scale = self._affine(self.rsqrt(spread + eps), weight, None, *layout)
            evaluated = self._affine((x - centre) * scale, None, bias, *layout)
            count = count_along(x, axes)
            unbiased = variance * count / (count - 1)
            for parameter, seen in zip(running, (mean, unbiased), strict=True):
                moved = self._read_state(parameter) * (1 - momentum) + self.reshape(seen, -1) * momentum
                normal = self._write_state(normal, parameter, moved)
            if isinstance(count, Size) or count == 1:
                normal = self._required(
                    normal, count - 1, "needs more than one value per channel in training"
                )
            normal = self._node("by_mode", (normal, evaluated), x._type)
        return normal

    def _running_statistic(self, statistic: Tensor | None) -> Tensor:
        fits = isinstance(statistic, Tensor) and self._own(statistic)._op == "parameter"
        fits = fits and self._own(statistic)._attrs["name"] in self._frozen
        need(fits, "both running statistics to be parameters with trainable=False", statistic)
        return self._own(statistic)
