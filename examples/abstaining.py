"""Two models that may abstain: by a reject class, and by a threshold on a score of one's own."""

from digits_net import X_TEST, X_VAL, Y_TEST, Y_VAL, trained

import rsbench


def energy_score(logits):
    """Higher must mean less sure."""
    return -logits.logsumexp(1)


shared = {"eps": [0, 0.05, 0.1], "attack": "adaptive"}
print(rsbench.evaluate(trained(rejects_noise=True), X_TEST, Y_TEST, reject_class=10, **shared), end="\n\n")

# The threshold accepts 80% of the validation images. reject_above=U would set it directly.
rule = {"score": energy_score, "validation": (X_VAL, Y_VAL), "accept": 0.8}
results = rsbench.evaluate(trained(), X_TEST, Y_TEST, **rule, **shared)
print(results)
