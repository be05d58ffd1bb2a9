"""−max z (Hendrycks et al. 2022). Any head's class scores serve as z."""

from torch import Tensor

from rsbench.uq.scores.base import Fitted, Score, ScoreInputs


class MaxLogit(Score):
    is_signed, is_default = True, False

    def __call__(self, inputs: ScoreInputs, fitted: Fitted) -> Tensor:
        return -inputs.model.class_scores(inputs.raw).amax(1)

    def why_unsupported(self, inputs: ScoreInputs) -> str:
        is_normalised = (inputs.model.class_scores(inputs.raw).logsumexp(1).abs() < 1e-2).all()
        return "its outputs are normalised already, so they hold no logit" if is_normalised else ""
