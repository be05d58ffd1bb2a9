"""The training methods, by the name that follows a competitor's, as in ``rsnn+trades``."""

from rsbench.training.methods.acet import ACET
from rsbench.training.methods.base import TrainingMethod
from rsbench.training.methods.fast import Fast
from rsbench.training.methods.ibp import IBP
from rsbench.training.methods.pgd import PGD
from rsbench.training.methods.trades import TRADES

METHODS: dict[str, TrainingMethod] = {
    "pgd": PGD(),
    "fast": Fast(),
    "trades": TRADES(),
    "ibp": IBP(),
    "acet": ACET(),
}
