"""The competitors by name. A new one is a file in this package and an entry here."""

from rsbench.models.bnn import BNN
from rsbench.models.cnn import CNN
from rsbench.models.competitor import Competitor
from rsbench.models.edl import EDL
from rsbench.models.ensemble import Ensemble
from rsbench.models.lb_bnn import LaplaceBridge
from rsbench.models.rsnn import RSNN
from rsbench.models.rsnn_mass import MassRSNN

_KINDS: tuple[type[Competitor], ...] = (CNN, RSNN, MassRSNN, BNN, LaplaceBridge, Ensemble, EDL)
COMPETITORS = {kind.name: kind for kind in _KINDS}
