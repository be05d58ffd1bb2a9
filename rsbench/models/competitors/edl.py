"""``edl``: evidential deep learning (Sensoy et al. 2018). Evidence e = g(z), α = e + 1, p = α/Σα."""

from typing import Any, ClassVar, Literal

from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn import functional as F

from rsbench.core.classifier import Classifier
from rsbench.core.course import Batch
from rsbench.models import dirichlet
from rsbench.models.competitor import HeadOnBackbone, Options

_ACTIVATIONS = {
    "softplus": F.softplus,
    "relu": F.relu,
    # Above 10, exp goes on along its tangent: it stays finite, and two large outputs do not tie.
    "exp": lambda z: z.clamp_max(10).exp() * (1 + (z - 10).relu()),
    "elu": lambda z: F.elu(z) + 1,
}


Activation = Literal["softplus", "relu", "exp", "elu"]


class EvidentialOptions(Options):
    activation: Activation = "softplus"
    fit: Literal["digamma", "squared", "log"] = "digamma"
    kl_weight: NonNegativeFloat | None = None
    """λ. The default is 1/N, since the KL grows with the classes and a large one collapses the model."""
    kl_on: Literal["wrong", "all"] = "wrong"


class EvidentialReader(Classifier):
    """Outputs whose activation is the evidence."""

    is_evidential = True
    options: Any

    @property
    def activation(self) -> str:
        return self.options.activation

    def concentration(self, raw: Tensor) -> Tensor:
        return _ACTIVATIONS[self.activation](raw) + 1  # type: ignore[operator]

    def log_probs(self, raw: Tensor) -> Tensor:
        alpha = self.concentration(raw)
        return alpha.log() - alpha.sum(1, keepdim=True).log()

    def uncertainty(self, raw: Tensor) -> dict[str, Tensor]:
        return dirichlet.uncertainty_scores(self.concentration(raw))

    def loss(self, raw: Tensor, labels: Tensor, progress: float | Tensor = 1.0) -> Tensor:
        """The fit plus progress·λ·KL[Dir(α̃) ‖ Dir(1)], where α̃ is α with the true class at 1."""
        alpha, truth = self.concentration(raw), F.one_hot(labels, self.n_classes).to(raw)
        penalised = alpha if self.options.kl_on == "all" else truth + (1 - truth) * alpha
        weight = 1 / self.n_classes if self.options.kl_weight is None else self.options.kl_weight
        return dirichlet.fit(alpha, truth, self.options.fit) + progress * weight * dirichlet.kl_to_uniform(penalised)


class EvidentialNetwork(HeadOnBackbone, EvidentialReader):
    def confidence(self, raw: Tensor) -> Tensor:
        return raw.logsumexp(1)

    def outlier_loss(self, raw: Tensor) -> Tensor:
        """−log vacuity, which is 0 without evidence."""
        return self.concentration(raw).mean(1).log()


class EDL(EvidentialNetwork):
    name = "edl"
    classifies_elements = True
    summary = "Evidential deep learning"
    options_type: ClassVar[type[Options]] = EvidentialOptions

    def training_loss(self, batch: Batch) -> Tensor:
        """The KL's weight rises linearly over the training. A sample's own weight applies to that term alone."""
        return self.loss(batch.run(batch.x), batch.labels, batch.progress * batch.weights).mean()
