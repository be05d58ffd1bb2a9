"""A model that may abstain. An attack on it succeeds only with an answer that is wrong and accepted."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rsbench.core.classifier import Classifier, complement, margin_against

OUT_OF_REACH = 1e3


@dataclass(frozen=True)
class RejectRule:
    """It abstains if ``reject_class`` has the highest score, or if the uncertainty ``score`` is ``above`` that."""

    reject_class: int | None = None
    score: str = ""
    above: float | None = None

    def excess(self, model: Classifier, raw: Tensor, scores: Tensor, answers: Tensor | None = None) -> Tensor:
        """[B]: above 0 where it abstains. ``scores`` are its log-probabilities or class scores.

        With ``answers``, the reject class is set against those classes, whether or not they lead.
        """
        parts = []
        if self.reject_class is not None and answers is not None:
            parts.append(scores[:, self.reject_class] - scores.gather(1, answers[:, None])[:, 0])
        elif self.reject_class is not None:
            parts.append(-margin_against(scores, torch.full((len(scores),), self.reject_class, device=scores.device)))
        if self.above is not None:
            parts.append((scores_to_reject_by(model, raw)[self.score] - self.above).nan_to_num(torch.inf).to(scores))
        return torch.stack(parts).amax(0)

    def aimed(self, model: Classifier, raw: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
        """Scores [B, N] in which the true class is behind only at a success, so that every loss leads to one.

        The margin is the other class's lead less 2 while the true class is ahead. At a rejected wrong answer it is
        between −π/2 and 0, and rises as the excess falls.
        """
        excess, truth = self.excess(model, raw, scores), labels.to(scores.device)[:, None]
        if self.reject_class is not None:
            places = torch.full_like(truth, self.reject_class)
            scores = scores.scatter(1, places, scores.detach().amin(1, keepdim=True) - OUT_OF_REACH)
        own, lead = scores.gather(1, truth)[:, 0], margin_against(scores, truth[:, 0])
        raised = torch.where(lead < 0, own + 2, own + (lead + excess.atan()).relu())
        return scores.scatter(1, truth, raised[:, None])


def scores_to_reject_by(model: Classifier, raw: Tensor) -> dict[str, Tensor]:
    return {"msp": complement(model.log_probs(raw)).amin(1), **model.uncertainty(raw)}
