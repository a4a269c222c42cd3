"""Your own loss term, with a frozen network: the estimate's features should match the real image's.

anystep --plugins=examples/own_loss_term.py --config=tim_digits --config.loss_terms=features --workdir=runs/features
anystep sample --workdir=runs/features --out=features.png --steps=1
anystep evaluate --workdir=runs/features --steps=1,4 --count=1000
anystep export --workdir=runs/features --out=exports/features

Only training needs this file.
"""

from flax import nnx

from common.arrays import PerRow
from common.terms import LOSS_TERMS, Prediction, Term


def features(weight: float = 0.5, channels: int = 1) -> Term:
    def load() -> nnx.Module:
        """Random filters here; read pretrained weights in their place."""
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Conv(channels, 16, (3, 3), rngs=rngs), nnx.relu, nnx.Conv(16, 32, (3, 3), rngs=rngs))

    def loss(prediction: Prediction, network: nnx.Sequential) -> PerRow:
        distance = abs(network(prediction.estimate) - network(prediction.target)).mean((1, 2, 3))
        return (1 - prediction.t) * distance  # near pure noise, no estimate can know which image it was

    return Term(loss, weight, load)


LOSS_TERMS["features"] = features
