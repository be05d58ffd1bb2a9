import numpy as np
import pytest
import torch
from scipy import stats

import rsbench
from rsbench.regression.heads import gaussian_mixture


def test_the_nig_loss_is_scipys_student_t_and_the_penalty():
    head, z, y = rsbench.NIGHead(3, penalty=0.3), 3 * torch.randn(200, 4).double(), 5 * torch.randn(200).double()
    gamma, nu, alpha, beta = (part.numpy() for part in head.nig_parameters(z))
    law = stats.t(2 * alpha, gamma, np.sqrt(beta * (1 + nu) / (nu * alpha)))
    penalty = 0.3 * np.abs(y.numpy() - gamma) * (2 * nu + alpha)
    assert float(head.get_loss(z, y)) == pytest.approx((penalty - law.logpdf(y)).mean(), rel=1e-10)
    found = head.predictive(z)
    np.testing.assert_allclose(found.nll(y), -law.logpdf(y), rtol=1e-9)
    np.testing.assert_allclose(found.mean + found.half_width(0.9), law.ppf(0.95), rtol=1e-9)


def test_the_variances_are_those_of_draws_from_the_prior():
    head, z = rsbench.NIGHead(3), torch.tensor([[1.0, 0.5, 4, 2], [-2, -1, 6, 0.3], [0, 3, 9, 5]]).double()
    gamma, nu, alpha, beta = (part.numpy() for part in head.nig_parameters(z))
    random, found = np.random.default_rng(0), head.predictive(z)
    variance = beta / random.gamma(alpha, size=(400_000, 3))
    mean = random.normal(gamma, np.sqrt(variance / nu))
    y = random.normal(mean, np.sqrt(variance))
    np.testing.assert_allclose(found.aleatoric, variance.mean(0), rtol=0.01)
    np.testing.assert_allclose(found.epistemic, mean.var(0), rtol=0.01)
    np.testing.assert_allclose(found.aleatoric + found.epistemic, y.var(0), rtol=0.01)
    np.testing.assert_allclose((np.abs(y - gamma) <= found.half_width().numpy()).mean(0), 0.95, atol=0.002)


def test_a_mixture_is_read_as_the_gaussian_of_its_moments():
    found = gaussian_mixture(torch.tensor([[0.0, 4.0]]), torch.tensor([[1.0, 9.0]]))
    assert [float(part) for part in (found.mean, found.aleatoric, found.epistemic, found.scale)] == [2, 5, 4, 3]
    assert float(found.nll(torch.tensor([7.0]))) == pytest.approx(-stats.norm(2, 3).logpdf(7))
    assert float(found.half_width()) == pytest.approx(3 * 1.959964)


def test_the_interval_has_a_gradient_through_its_degrees_of_freedom():
    head, z = rsbench.NIGHead(3), torch.randn(5, 4).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda z: head.predictive(z).half_width(), z, rtol=2e-3)


def test_a_column_of_targets_does_not_broadcast_and_extreme_outputs_stay_finite():
    head, y = rsbench.NIGHead(3), torch.randn(6)
    z = (200 * torch.randn(6, 4)).requires_grad_()
    assert (loss := head.get_loss(z, y)) == head.get_loss(z, y[:, None])
    assert torch.autograd.grad(loss, z)[0].isfinite().all()
    with pytest.raises(rsbench.InputError, match="one target for each"):
        head.get_loss(z, torch.randn(6, 2))
    assert head.predict_with_uncertainty(torch.randn(2, 3)).epistemic.dtype == torch.float64
