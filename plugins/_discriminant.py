"""Linear discriminant analysis from sums that can be merged, and moved when the features move."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad


class Statistics(NamedTuple):
    #: Each class's rows and their mean, and the sum over all rows of (f − its class's mean)(f − its class's mean)ᵀ.
    counts: Tensor
    means: Tensor
    scatter: Tensor

    @classmethod
    def of(cls, features: Tensor, targets: Tensor, classes: int) -> Self:
        counts = features.new_zeros(classes).index_add(0, targets, torch.ones_like(features[:, 0]))
        sums = features.new_zeros(classes, features.shape[1]).index_add(0, targets, features)
        means = sums / counts.clamp_min(1)[:, None]
        return cls(counts, means, (features - means[targets]).T @ (features - means[targets]))

    def merged(self, earlier: "Statistics | None") -> "Statistics":
        """Those of both sets of rows together (Chan et al., 1979). `earlier` may lack the last classes."""
        if earlier is None:
            return self
        new = len(self.counts) - len(earlier.counts)
        old_counts, apart = pad(earlier.counts, (0, new)), pad(earlier.means, (0, 0, 0, new)) - self.means
        share = (old_counts / (self.counts + old_counts).clamp_min(1))[:, None]
        between = apart.T @ (apart * share * self.counts[:, None])
        return Statistics(
            self.counts + old_counts, self.means + share * apart, self.scatter + earlier.scatter + between
        )

    def moved(self, matrix: Tensor, shift: Tensor) -> "Statistics":
        """Those of `features @ matrix + shift`."""
        return Statistics(self.counts, self.means @ matrix + shift, matrix.T @ self.scatter @ matrix)

    def last_layer(self, prior: float, *, bias: bool) -> tuple[Tensor, Tensor]:
        """The weights and biases whose softmax is the posterior, if all classes are equally common.

        The covariance is shrunk as if `prior` rows for each dimension had shown no correlation at all.
        """
        counts, means, size = self.counts, self.means, self.means.shape[1]
        identity = torch.eye(size, dtype=means.dtype, device=means.device)
        centre = (counts > 0).to(means.dtype) @ means / (counts > 0).sum()
        apart, freedom = (means - centre) * (counts > 0)[:, None], (counts - 1).clamp_min(0).sum()
        within = self.scatter / freedom.clamp_min(1)
        # With one row a class, only the distances between the classes give a scale.
        variance = within.diagonal().mean().maximum(1e-3 * apart.square().mean()).clamp_min(1e-30)
        shrunk = (self.scatter + prior * size * variance * identity) / (freedom + prior * size)
        precision = torch.cholesky_inverse(torch.linalg.cholesky(shrunk))
        weight = apart @ precision
        # The mean of few rows is far from every input, which would count against its class.
        noise = (precision * within).sum() / counts.clamp_min(1)
        offsets = ((noise - (weight * (means + centre)).sum(1)) / 2).masked_fill(counts == 0, -1e4)
        if bias:
            return weight, offsets
        spread = shrunk + apart.T @ apart / len(apart) + centre[:, None] * centre
        constant = torch.linalg.solve(spread, centre)  # its product with any features is about 1
        return weight + offsets[:, None] * constant / (constant @ centre), torch.zeros_like(offsets)


def drift(before: Tensor, after: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """The matrix and the shift that best take `before` to `after`. The penalty draws the matrix to the identity."""
    centred, change = before - before.mean(0), after - before
    gram, identity = centred.T @ centred, torch.eye(before.shape[1], dtype=before.dtype, device=before.device)
    penalty = (ridge * gram.diagonal().mean()).clamp_min(1e-30)
    slope = torch.linalg.solve(gram + penalty * identity, centred.T @ (change - change.mean(0)))
    return identity + slope, change.mean(0) - before.mean(0) @ slope
