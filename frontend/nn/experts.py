"""A layer that sends each token through a few of many networks."""

from typing import Any

from ..arguments import as_flag, as_int, need
from ..graph import Graph
from ..initializers import uniform
from ..tensor import Tensor
from .basic import Linear
from .blocks import Function, named_activation
from .layer import Layer


class MixtureOfExperts(Layer):
    """Each token goes through the `top_k` experts that `router` scores highest, however many others do.

    Their results are weighted by the router's softmax, which with `normalize` is scaled to add up to one over
    those chosen. `activation` is "swiglu" or one of Mlp's. A call gives the result and the balancing loss.
    """

    def __init__(
        self,
        g: Graph,
        name: str,
        width: int,
        hidden: int,
        experts: int,
        top_k: int = 2,
        *,
        activation: str | Function = "swiglu",
        normalize: bool = True,
        init: Any = None,
    ) -> None:
        with self._declaring(g, name):
            width, hidden = as_int(width, "width", 1), as_int(hidden, "hidden", 1)
            self._experts, self._top_k = as_int(experts, "experts", 1), as_int(top_k, "top_k", 1)
            need(self._top_k <= self._experts, f"a top_k of at most the {experts} experts", top_k)
            self._normalize, gated = as_flag(normalize, "normalize"), activation == "swiglu"
            self._activation = self._gated if gated else named_activation(g, activation)
            self._router = Linear(g, f"{name}.router", width, experts, bias=False, init=init)
            self.up = self._weights("up", width, hidden * (1 + gated), init)
            self.down = self._weights("down", hidden, width, init)

    def _weights(self, role: str, n_in: int, n_out: int, init: Any) -> Tensor:
        spread = uniform(-(n_in**-0.5), n_in**-0.5)
        return self._parameter(role, [self._experts, n_in, n_out], spread if init is None else init)

    def _gated(self, x: Tensor) -> Tensor:
        return self._g.swiglu(*self._g.split(x, 2, -1))

    def __call__(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`mask` is bool, with an entry for each token. The balancing loss counts those where it is true."""
        g, width, k = self._g, self.up.shape[1], self._top_k
        self._need(isinstance(x, Tensor) and x.shape[-1:] == (width,), f"a tensor of [..., {width}]", x)
        fits = mask is None or (
            isinstance(mask, Tensor) and (mask.shape, mask.dtype) == (x.shape[:-1], "bool")
        )
        self._need(fits, "a bool mask with an entry for each token", x, mask)
        with g.scope(self._name):
            tokens = g.reshape(x, (-1, width))
            # Rounded scores would often tie.
            with g.full_precision():
                scores = g.softmax(self._router(tokens))
            shares, chosen = g.topk(scores, k)
            if self._normalize:
                shares = shares / g.sum(shares, -1, keepdims=True)
            results = g.reshape(self._routed(tokens, g.reshape(chosen, [-1])), (*shares.shape, width))
            mixed = g.reshape(g.sum(results * shares[..., None], 1), x.shape)
            return mixed, self._balancing_loss(scores, chosen, mask)

    def _routed(self, tokens: Tensor, chosen: Tensor) -> Tensor:
        """The result of each choice. The sort is stable, so an expert has its tokens in their own order."""
        g = self._g
        keys, order = g.sort(chosen)
        inverse, experts = g.argsort(order), g.constant(list(range(self._experts)), "int32")
        sizes = g.searchsorted(keys, experts, right=True) - g.searchsorted(keys, experts)
        rows = g._permuted_rows(tokens, order, inverse, self._top_k)
        hidden = self._activation(g.grouped_matmul(rows, self.up, sizes))
        return g._permuted_rows(g.grouped_matmul(hidden, self.down, sizes), inverse, order)

    def _balancing_loss(self, scores: Tensor, chosen: Tensor, mask: Tensor | None) -> Tensor:
        """The sum over experts of their share of the choices times their mean score, scaled so even is 1."""
        g = self._g
        picks = g.mean(g.cast(g.equal(chosen[..., None], list(range(self._experts))), "float32"), 1)
        if mask is None:
            return g.sum_all(g.mean(picks, 0) * g.mean(scores, 0)) * self._experts
        counted = g.reshape(mask, (-1, 1))
        count = g.maximum(g.sum_all(g.cast(counted, "float32")), 1.0)
        picked, scored = (g.sum(g.where(counted, each, 0.0), 0) / count for each in (picks, scores))
        return g.sum_all(picked * scored) * self._experts
