import pytest
import torch
from torch.distributions import Dirichlet, Normal, kl_divergence
from torch.nn import functional as F
from toys import COMPETITORS

import rsbench
from rsbench.data.dataset import as_pixels
from rsbench.data.named import load_digits
from rsbench.models import dirichlet
from rsbench.models.backbones import Backbone
from rsbench.models.competitor import Blueprint
from rsbench.models.competitors.edl import EDL, EvidentialOptions


@pytest.fixture
def alpha():
    return 1 + 5 * torch.rand(6, 4, dtype=torch.float64)


def test_dirichlet_terms_agree_with_torch(alpha):
    assert torch.allclose(dirichlet.differential_entropy(alpha), Dirichlet(alpha).entropy())
    uniform = Dirichlet(torch.ones_like(alpha))
    assert torch.allclose(dirichlet.kl_to_uniform(alpha), kl_divergence(Dirichlet(alpha), uniform))
    sampled = torch.special.entr(Dirichlet(alpha).sample((40_000,))).sum(2).mean(0)
    scores = dirichlet.uncertainty_scores(alpha)
    assert torch.allclose(scores["expected_entropy"], sampled, atol=5e-3)
    assert torch.allclose(scores["mutual_information"], scores["entropy"] - sampled, atol=5e-3)
    assert torch.allclose(scores["vacuity"], 4 / alpha.sum(1))


@pytest.mark.parametrize("fit", ["digamma", "squared"])
def test_the_evidential_fit_is_the_expected_loss_under_the_dirichlet(alpha, fit):
    model = EDL(Blueprint("small-cnn", (1, 8, 8), 4), EvidentialOptions(activation="relu", fit=fit, kl_weight=0))
    labels = torch.randint(4, (6,))
    p, truth = Dirichlet(alpha).sample((40_000,)), F.one_hot(labels, 4)
    losses = -(truth * p.log()) if fit == "digamma" else (truth - p) ** 2
    assert torch.allclose(model.loss(alpha - 1, labels), losses.sum(2).mean(0), atol=2e-2)


@pytest.mark.parametrize(("kl_on", "spared"), [("wrong", True), ("all", False)])
def test_the_evidential_penalty_spares_the_true_class_unless_told(alpha, kl_on, spared):
    model = EDL(Blueprint("small-cnn", (1, 8, 8), 4), EvidentialOptions(kl_on=kl_on))
    z, labels = alpha.requires_grad_(), torch.zeros(6, dtype=torch.long)
    (model.loss(z, labels, progress=1) - model.loss(z, labels, progress=0)).sum().backward()
    assert bool((z.grad[:, 0].abs() < 1e-12).all()) == spared


@pytest.mark.parametrize("name", COMPETITORS)
def test_each_competitor_learns_and_answers_each_image_by_itself(trained_run, digits, name):
    model, (x, y) = rsbench.load_model(trained_run, name), digits
    whole, part = model.predict(x), model.predict(x[40:43])
    assert (whole.classes == y).float().mean() > 0.85
    assert torch.allclose(whole.log_probs.exp().sum(1), torch.ones(len(x)).double())
    assert torch.allclose(whole.log_probs[40:43].exp(), part.log_probs.exp(), atol=1e-4)
    mixed = model.predict((x + x.roll(1, 0)) / 2)
    assert mixed.uncertainty["entropy"].mean() > whole.uncertainty["entropy"].mean()
    assert all(score.isfinite().all() for score in whole.uncertainty.values())


def test_members_are_independent_and_only_the_laplace_model_reuses_the_cnn(trained_run):
    cnn, laplace, ensemble = (rsbench.load_model(trained_run, name) for name in ("cnn", "lb-bnn", "ensemble"))
    assert torch.equal(cnn.head.weight, laplace.head.weight)
    assert len({float(model.head.weight.sum()) for model in (cnn, *ensemble.members)}) == 3


def test_the_variational_kl_agrees_with_torch(trained_run):
    layer = rsbench.load_model(trained_run, "bnn").head
    expected = kl_divergence(Normal(layer.mean.weight, layer.log_std.exp()), Normal(0.0, 0.1)).sum()
    assert float(layer.kl(0.1)) == pytest.approx(float(expected), rel=1e-4)


def test_the_laplace_bridge_agrees_with_a_dense_posterior(trained_run, digits):
    model = rsbench.load_model(trained_run, "lb-bnn")
    features = model.backbone(as_pixels(load_digits().for_training(500)[0].images()))
    p, phi = model.head(features).double().softmax(1), F.pad(features, (0, 1), value=1.0).double()
    # The features' basis makes the Kronecker precision block-diagonal: one 10×10 block for each of its vectors.
    values, basis = torch.linalg.eigh(phi.T @ phi)
    fisher = torch.diag(p.mean(0)) - p.T @ p / len(p)
    blocks = torch.linalg.inv(values[:, None, None] * fisher + model.prior_precision * torch.eye(10))
    x = digits[0][:1]
    weights = (F.pad(model.backbone(x), (0, 1), value=1.0).double() @ basis)[0] ** 2
    sigma, mu = (weights[:, None, None] * blocks).sum(0), model.head(model.backbone(x))[0].double()
    mu = mu - sigma.sum(1) * mu.sum() / sigma.sum()
    sigma = sigma - torch.outer(sigma.sum(1), sigma.sum(0)) / sigma.sum()
    alpha = (1 - 2 / 10 + mu.exp() * (-mu).exp().sum() / 100) / sigma.diag()
    assert torch.allclose(model.class_scores(model(x))[0].double(), alpha.log(), atol=1e-2)


def test_the_laplace_gradient_flows_through_the_variance(trained_run, digits):
    x = digits[0][:2].clone().requires_grad_()
    rsbench.load_model(trained_run, "lb-bnn")(x)[:, 1].sum().backward()
    assert x.grad.abs().sum() > 0


@pytest.mark.parametrize("name", ["small-cnn", "tiny-cifar", "fast-cifar", "resnet18", "timm:resnet10t"])
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 20, 33)])
def test_backbones_take_grey_tiny_and_oblong_images(name, shape):
    backbone = Backbone(name, shape).eval()
    features = backbone(torch.rand(3, *shape))
    assert features.shape == (3, backbone.width)
    assert not torch.equal(features[0], features[1])
