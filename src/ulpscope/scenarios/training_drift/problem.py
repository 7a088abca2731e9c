"""The two-network problem: u tries to solve a differential equation, and v looks for its faults.

The standalone script copies these functions and classes, so they use only torch and each other.
"""

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim.adam import adam

Weights = list[Tensor]  # a weight, then a bias, for each Linear in turn


def draw_weights(width: int, depth: int, device: torch.device | str) -> tuple[Weights, Weights]:
    """Xavier-normal weights and zero biases for u and v, drawn by that device's generator."""

    def draw() -> Weights:
        weights = []
        for shape in [(width, 2), *[(width, width)] * (2 * depth), (1, width)]:
            weight = torch.empty(shape, device=device)
            torch.nn.init.xavier_normal_(weight)
            weights += [weight, weight.new_zeros(shape[0])]
        return weights

    return draw(), draw()


def draw_points(count: int) -> tuple[Tensor, Tensor]:
    """Sobol points inside the unit square, and a fifth as many on each of its edges."""
    inside = torch.quasirandom.SobolEngine(2).draw(count + 1)[1:]  # type: ignore[no-untyped-call]
    along = inside[: count // 5, :1]
    sides = [torch.cat([along, torch.full_like(along, at)], dim=1) for at in (0, 1)]
    return inside, torch.cat([*sides, *(side.flip(1) for side in sides)])


def network(weights: Weights, points: Tensor) -> Tensor:
    hidden = functional.linear(points, weights[0], weights[1])
    for block in range(2, len(weights) - 2, 4):
        inner = functional.linear(hidden, weights[block], weights[block + 1]).tanh()
        hidden = hidden + functional.linear(inner, weights[block + 2], weights[block + 3]).tanh()
    return functional.linear(hidden, weights[-2], weights[-1]).squeeze(1)


def target(points: Tensor) -> Tensor:
    """g, which u must equal on the edges, and which the printed error compares it with."""
    return torch.minimum(points[:, 0], 1 - points[:, 0]) ** 2


def distance(first: Tensor, second: Tensor) -> float:
    """How far `second` is from `first`, as a share of the length of `first`."""
    return float((second - first).norm() / first.norm())


class Player:
    """One network and its Adam. The class in torch.optim would import the compiler: seconds."""

    STEPS_PER_HALVING = 1000

    def __init__(self, weights: Weights, learning_rate: float) -> None:
        self.weights = [weight.requires_grad_() for weight in weights]
        self.learning_rate = learning_rate
        self.means = [torch.zeros_like(weight) for weight in weights]
        self.squares = [torch.zeros_like(weight) for weight in weights]
        self.steps = [torch.tensor(0.0) for _ in weights]

    def minimise(self, loss: Tensor) -> None:
        gradients = list(torch.autograd.grad(loss, self.weights))
        halvings = int(self.steps[0]) // self.STEPS_PER_HALVING
        with torch.no_grad():
            adam(
                self.weights,
                gradients,
                self.means,
                self.squares,
                [],
                self.steps,
                lr=self.learning_rate / 2**halvings,
                beta1=0.9,
                beta2=0.999,
                eps=1e-8,
                weight_decay=0,
                amsgrad=False,
                maximize=False,
            )


class Training:
    """One run, on the device and in the dtype of the weights that it is given."""

    EDGE_PENALTY = 10

    def __init__(
        self, u: Weights, v: Weights, inside: Tensor, edges: Tensor, learning_rate: float
    ) -> None:
        self.u, self.v = Player(u, learning_rate), Player(v, learning_rate)
        self.inside = inside.to(u[0], copy=True).requires_grad_()
        self.edges = edges.to(u[0])
        self.epoch = 0

    def train_one_epoch(self) -> None:
        self.learn_from(self.next_loss())

    @property
    def learner(self) -> Player:
        """u learns in two epochs out of three, and v in the third."""
        return self.u if self.epoch % 3 < 2 else self.v

    def next_loss(self) -> Tensor:
        if self.learner is self.u:
            return self.loss_of_u()
        residual, size = self._residual(learner=self.v)
        return (size - 1) ** 2 - residual

    def learn_from(self, loss: Tensor) -> None:
        self.learner.minimise(loss)
        self.epoch += 1

    def loss_of_u(self) -> Tensor:
        miss = network(self.u.weights, self.edges) - target(self.edges)
        return self._residual(learner=self.u)[0] + self.EDGE_PENALTY * miss.abs().mean()

    def _residual(self, learner: Player) -> tuple[Tensor, Tensor]:
        """R, which is how badly u fails the test function phi, and the mean of phi squared."""
        x, y = self.inside.unbind(1)
        u = network(self.u.weights, self.inside)
        phi = network(self.v.weights, self.inside) * x * y * (1 - x) * (1 - y)
        (u_slope,) = torch.autograd.grad(u.sum(), self.inside, create_graph=learner is self.u)
        (phi_slope,) = torch.autograd.grad(phi.sum(), self.inside, create_graph=learner is self.v)
        if learner is self.u:
            phi = phi.detach()
        size = (phi**2).mean()
        return ((u_slope * phi_slope).sum(1) + 2 * phi).mean() ** 2 / size, size

    def solution(self, points: Tensor) -> Tensor:
        with torch.no_grad():
            return network(self.u.weights, points.to(self.inside))

    def printed_error(self) -> float:
        return distance(target(self.inside.detach()), self.solution(self.inside))

    def flat_weights(self) -> Tensor:
        """All of u's weights in one float64 vector on the CPU."""
        return torch.cat([weight.detach().flatten() for weight in self.u.weights]).cpu().double()
