"""``+trades``: the own loss on clean inputs, plus the divergence that an attack can cause (Zhang et al. 2019)."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from rsbench.attacks.losses import Loss, Outputs
from rsbench.core.course import Batch
from rsbench.models.competitor import Competitor
from rsbench.training.methods.base import OwnLoss
from rsbench.training.methods.pgd import PGDOptions
from rsbench.training.methods.robust import RobustMethod, attacked, ball_around, even_steps, run_as_deployed


class TRADESOptions(PGDOptions):
    trades_weight: NonNegativeFloat = 6.0
    """The paper's β."""


class TRADES(RobustMethod):
    summary, options_type = "TRADES: the clean loss, plus how far an attack moves the prediction", TRADESOptions

    def loss(self, model: Competitor, batch: Batch, own_loss: OwnLoss) -> Tensor:
        with torch.no_grad():
            loss = away_from(model.class_scores(run_as_deployed(model, batch, batch.x)))
        points = attacked(model, batch, ball_around(batch.x, model, batch), even_steps(loss, model.options.steps))
        clean: list[Tensor] = []

        def run(x: Tensor, draws: Sequence[int] = ()) -> Tensor:
            raw = batch.run(x, draws)
            if x is batch.x:
                clean.append(raw)
            return raw

        fit = own_loss(replace(batch, run=run))
        divergence = model.divergence(clean[0] if clean else batch.run(batch.x), batch.run(points))
        return fit + model.options.trades_weight * divergence.mean()


def away_from(clean: Tensor) -> Loss:
    """Its gradient points where that of KL[p ‖ q] does, for the softmaxes p of ``clean`` and q of the class scores.

    That is q − p in the scores. It is scaled up here, and the top class takes minus the sum of the others, so that it
    does not round to 0 where both are sure.
    """
    top = clean.argmax(1, keepdim=True)

    def loss(outputs: Outputs) -> Tensor:
        scores = outputs.class_scores()
        both = torch.stack([clean[outputs.rows], scores.detach()]).log_softmax(2)
        others = both.scatter(2, top[outputs.rows].expand(2, -1, -1), -torch.inf)
        p, q = (others - others.amax((0, 2), keepdim=True)).exp()
        return ((q - p) * (scores - scores.gather(1, top[outputs.rows]))).sum(1)

    return loss
