"""The proof for a text: the model is asked about every text that the threat allows."""

import time
from itertools import islice

import torch
from torch import Tensor

from rsbench.attacks.deployed import DeployedModel
from rsbench.certification.prover import Proof, Refutes
from rsbench.certification.trace import NotCertifiable
from rsbench.core.classifier import Classifier, margin_against
from rsbench.core.code_digest import code_digest
from rsbench.core.compute import Batcher
from rsbench.core.deadline import Deadline
from rsbench.core.texts import decoded, encoded
from rsbench.threats import ThreatGrid
from rsbench.threats.text import TextThreat, changed, count_of, every_way

_AT_ONCE = 64
_MARGIN = 1e-4  # in log-probability: a text in another batch is rounded otherwise


class Enumeration:
    def __init__(self, model: Classifier) -> None:
        if model.random:
            raise NotCertifiable("it is random")
        self.model, function = DeployedModel(model, 1, Batcher(_AT_ONCE)), getattr(model, "module", None)
        self.key = code_digest(getattr(function, "function", type(function)))

    @torch.no_grad()
    def prove(self, x: Tensor, label: int, grid: ThreatGrid, levels: range, seconds: float, refutes: Refutes) -> Proof:
        """It stops as soon as its pace shows that the time will not do. Words past the model's limit count too,
        since a shorter word before them may bring them in.
        """
        assert issubclass(grid.norm, TextThreat)
        (text,), proof, deadline = decoded(x), Proof(levels[0] - 1), Deadline(seconds)
        choices, asked, started = grid.norm.choices(text, grid.domain), 0, time.monotonic()
        done = int(grid.eps[levels[0] - 1]) if levels[0] else 0
        for level in levels:
            sizes = range(done + 1, min(int(grid.eps[level]), len(choices)) + 1)
            left = sum(count_of(choices, size) for size in sizes)
            texts = (changed(text, changes) for size in sizes for changes in every_way(choices, size))
            while batch := [*islice(texts, _AT_ONCE)]:
                if asked and left > deadline.left * asked / (time.monotonic() - started):
                    return proof
                log_probs, excess = self.model.answers(encoded(batch).to(x))
                labels = torch.full((len(batch),), label, device=log_probs.device)
                lead = margin_against(log_probs, labels).nan_to_num(torch.inf).minimum(-excess)
                if lead.max() > -_MARGIN:
                    refutes(encoded([batch[int(lead.argmax())]], x.shape[-1]), level)
                    return proof
                asked, left = asked + len(batch), left - len(batch)
            proof, done = Proof(level, "enumeration"), int(grid.eps[level])
        return proof
