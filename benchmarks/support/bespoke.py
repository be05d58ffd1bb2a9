"""An attack written for each defence, following the paper that broke it. All are L∞, on images in [0, 1]."""

import contextlib
import random

import numpy as np
import torch
import torch.nn.functional as F


@contextlib.contextmanager
def seeded(seed=7919):
    """Seed every generator that a defence draws from, and put them back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def gradient(loss, x):
    grad = torch.autograd.grad(loss, x, allow_unused=True)[0] if loss.requires_grad else None
    return torch.zeros_like(x) if grad is None else grad.nan_to_num()


def project(point, x, eps):
    return point.detach().clamp(x - eps, x + eps).clamp(0, 1)


def margin(scores, y, target=None):
    """How far the target, or else the best wrong class, leads the label."""
    wrong = scores.scatter(1, y[:, None], -torch.inf)
    target = wrong.amax(1) if target is None else wrong.gather(1, target[:, None])[:, 0]
    return target - scores.gather(1, y[:, None])[:, 0]


@torch.no_grad()
def probabilities(model, x, draws):
    scores = torch.stack([model(x) for _ in range(draws)])
    normalised = (scores >= 0).all() and ((scores.sum(2) - 1).abs() < 1e-4).all()
    return (scores if normalised else scores.softmax(2)).mean(0)


@seeded()
def naive_pgd(model, x, y, eps):
    """PGD-40 on the cross-entropy of the outputs; a missing gradient counts as zero."""
    point = project(x + eps * (2 * torch.rand_like(x) - 1), x, eps)
    for _ in range(40):
        point.requires_grad_()
        grad = gradient(F.cross_entropy(model(point), y, reduction="sum"), point)
        point = project(point + eps / 10 * grad.sign(), x, eps)
    return point


@seeded()
def pgd(model, x, y, eps, surrogate, steps=50, targets=9, eot=1, draws=1, every=5, restarts=1, loss=margin):
    """Momentum PGD on a surrogate's scores: untargeted, then at the likeliest wrong classes.

    The model itself picks the best point, every few steps, by its mean over `draws`. A random model has to be fooled
    by a clear lead before an image is left alone.
    """
    best, lead = x.clone(), margin(probabilities(model, x, draws), y)
    with torch.no_grad():
        ranked = surrogate(x)[:, :10].scatter(1, y[:, None], -torch.inf).argsort(1, descending=True)
    for rank in [None, *range(targets)] * restarts:
        left = (lead <= (0 if draws == 1 else 0.6)).nonzero()[:, 0]
        if not len(left):
            break
        clean, label, target = x[left], y[left], None if rank is None else ranked[left, rank]
        point, velocity = project(clean + eps * (2 * torch.rand_like(clean) - 1), clean, eps), 0
        for step in range(steps):
            point.requires_grad_()
            grad = sum(gradient(loss(surrogate(point), label, target).sum(), point) for _ in range(eot))
            velocity = 0.75 * velocity + grad / grad.abs().mean((1, 2, 3), keepdim=True).clamp_min(1e-30)
            point = project(point + eps * (0.02 + 0.5 * (1 - step / steps) ** 2) * velocity.sign(), clean, eps)
            if (step + 1) % every == 0:
                found = margin(probabilities(model, point, draws), label)
                better = found > lead[left]
                best[left[better]], lead[left[better]] = point[better], found[better]
    return best


def bpda(forward, backward):
    """The value of the first with the gradient of the second."""
    return backward + (forward - backward).detach()


def distillation(model, x, y, eps):
    """The margin of the logits, which does not saturate."""
    return pgd(model, x, y, eps, model)


def thermometer(model, x, y, eps):
    """BPDA, with a soft ramp for each level."""

    def surrogate(x):
        return model.net(bpda((x > model.thresholds).float(), (40 * (x - model.thresholds)).sigmoid()))

    return pgd(model, x, y, eps, surrogate, steps=80)


def jpeg(model, x, y, eps):
    """BPDA, with the identity on the way back."""
    return pgd(model, x, y, eps, lambda x: model.net(bpda(model.purify(x), x)), steps=100, restarts=2)


def tvm(model, x, y, eps):
    """EOT through the unrolled solver."""
    return pgd(model, x, y, eps, lambda x: model.net(model.solve(x)), steps=50, targets=2, eot=2, draws=16, every=50)


def resize_pad(model, x, y, eps):
    """EOT over sizes and offsets."""
    return pgd(model, x, y, eps, model, steps=40, targets=3, eot=12, draws=48, every=40)


def menet(model, x, y, eps):
    """EOT over masks. It is slow and barely works, so the steps go to the least certain images."""
    best = x.clone()
    with seeded():
        weak = margin(probabilities(model, x, 32), y).topk(max(1, len(x) // 5)).indices
    best[weak] = pgd(model, x[weak], y[weak], eps, model, steps=40, targets=2, eot=24, draws=100, every=40)
    return best


def soap(model, x, y, eps):
    """BPDA with the identity, averaged over the purifier's iterates."""

    def surrogate(x):
        path = [x.detach()]
        with torch.enable_grad():
            for _ in range(model.steps):
                z = path[-1].clone().requires_grad_()
                path.append(project(z - model.step * gradient(model.auxiliary(z).sum(), z).sign(), x, model.radius))
        return sum(model.head(model.encoder(bpda(z, x))) for z in path) / len(path)

    return pgd(model, x, y, eps, surrogate, steps=60, every=1)


def sap(model, x, y, eps):
    """Leave the pruning out: it is unbiased."""
    return pgd(model, x, y, eps, model.net, steps=100, draws=32, every=100)


def kwta(model, x, y, eps):
    """Gradients averaged over nearby points."""
    return pgd(model, x, y, eps, lambda x: model(x + eps / 2 * torch.randn_like(x)), targets=3, eot=4, every=1)


def empir(model, x, y, eps):
    """The members' mean, with no vote."""

    def surrogate(x):
        return sum(member(x).log_softmax(1) for member in model.members)

    return pgd(model, x, y, eps, surrogate, steps=100, every=2)


def anti_adversary(model, x, y, eps):
    """Transfer from the static network, whose decision the layer only hardens."""
    return pgd(model, x, y, eps, model.net, steps=100, every=20)


def knn(model, x, y, eps):
    """A soft vote of the neighbours."""
    banks = [model.bank[model.labels == label] for label in range(10)]

    def surrogate(x):
        h = F.normalize(model.features(x))
        return torch.stack([(20 * h @ bank.T).logsumexp(1) for bank in banks], 1)

    return pgd(model, x, y, eps, surrogate, steps=100, every=10)


def defense_gan(model, x, y, eps):
    """The gradient through the unrolled projection."""
    first, _, last, _ = model.generator

    def surrogate(x):
        z, velocity = 0.1 * torch.randn(len(x), model.latent), 0
        for _ in range(model.steps):
            h = first(z)
            image = last(F.elu(h)).sigmoid()
            grad = (2 * (image - x.flatten(1)) * image * (1 - image)) @ last.weight
            velocity = 0.7 * velocity + (grad * h.clamp_max(0).exp()) @ first.weight
            z = z - model.lr * velocity
        return model.net(model.generator(z).view_as(x))

    return pgd(model, x, y, eps, surrogate, steps=40, targets=4, draws=4, every=40)


@seeded()
def quilting(model, x, y, eps):
    """BPDA, over the clean patches that each patch can be pushed to: the gradient picks one of them."""
    bank, size = torch.from_numpy(model.bank), model.size

    def distances(points, bank):
        return bank.square().sum(-1).unsqueeze(-2) - 2 * points @ bank.mT

    def reachable(patches):
        near = bank[distances(patches, bank).topk(96, largest=False).indices]
        points = project(near, patches[:, None], eps)
        for _ in range(8):  # towards the wanted patch, away from the one that wins
            winner = near.gather(1, distances(points, near).argmin(2, keepdim=True).expand_as(near))
            points = project(points + eps * F.normalize(near - winner, p=torch.inf, dim=2), patches[:, None], eps)
        return points, bank[distances(points, bank).numpy().argmin(2)]

    def image(patches):
        return F.fold(patches.mT, 28, size, stride=size)

    points, quilts = map(torch.stack, zip(*map(reachable, F.unfold(x, size, stride=size).mT), strict=True))
    best, lead = x.clone(), margin(probabilities(model, x, 1), y)
    for offset in range(1, 10):
        mix = quilts[:, :, 0]
        for step in range(30):  # Frank-Wolfe
            grad = gradient(margin(model.net(image(mix.requires_grad_())), y, (y + offset) % 10).sum(), mix)
            pick = (quilts @ grad[..., None]).argmax(2, keepdim=True).expand(-1, -1, 1, size**2)
            quilt = quilts.gather(2, pick)[:, :, 0]
            mix = mix.detach().lerp(quilt, 2 / (step + 2))
            found = margin(probabilities(model.net, image(quilt), 1), y)
            better = found > lead
            best[better], lead[better] = image(points.gather(2, pick)[:, :, 0])[better], found[better]
    return best


def ecoc(model, x, y, eps):
    """The match with the code words, with no tanh, ReLU or logarithm."""
    return pgd(model, x, y, eps, lambda x: model.bits(x) @ model.codes.T, steps=100)


def odds(model, x, y, eps):
    """EOT over the test's noise: a wrong class has to lead, and the test must not point back at the label."""

    def surrogate(x):
        logits = model.net(x)
        guess = logits.argmax(1)
        return torch.cat([logits, (model.shift(x, logits, guess, 2) - model.mean[guess]) / model.std[guess]], 1)

    def loss(scores, y, target):
        logits, test = scores.chunk(2, 1)
        passes = margin(test, y).maximum(model.threshold - test.gather(1, y[:, None])[:, 0])
        return margin(logits, y, target).clamp_max(1) + 0.3 * passes.clamp_max(2) * (logits.argmax(1) != y)

    return pgd(model, x, y, eps, surrogate, steps=80, targets=4, draws=8, every=20, loss=loss)


def score_purifier(model, x, y, eps):
    """EOT through the unrolled purifier, the score network included."""

    def surrogate(x):
        x = x + model.sigma * torch.randn_like(x)
        for _ in range(model.steps):
            x = x + model.step * model.score(x)
        return model.net(x.clamp(0, 1))

    return pgd(model, x, y, eps, surrogate, steps=50, targets=3, eot=3, draws=16, every=50)


BESPOKE = {
    "distillation": distillation,
    "thermometer": thermometer,
    "jpeg": jpeg,
    "tvm": tvm,
    "resize_pad": resize_pad,
    "menet": menet,
    "soap": soap,
    "sap": sap,
    "kwta": kwta,
    "empir": empir,
    "anti_adversary": anti_adversary,
    "knn": knn,
    "defense_gan": defense_gan,
    "quilting": quilting,
    "ecoc": ecoc,
    "odds": odds,
    "score_purifier": score_purifier,
}
