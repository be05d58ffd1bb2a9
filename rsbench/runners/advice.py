"""The command that trains a robust version of a competitor."""

import shlex
from fractions import Fraction

from rsbench.config import sections
from rsbench.config.flags import as_flags
from rsbench.config.settings import Settings
from rsbench.report.tables import eps_label
from rsbench.runners.options import CompetitorOptions

_OF_TRAINING = sections.Data, sections.ImageFiles, sections.Budgeting, sections.Training


def robust_training_command(settings: Settings, options: CompetitorOptions, name: str, eps: Fraction) -> str:
    """On the run's data, backbone and recipe, at this ε. It also attacks and audits the result."""
    kept = ({field for section in _OF_TRAINING for field in section.model_fields} | {"competitor"}) - {
        "options",
        "cache",
    }
    given = settings.model_dump(include=kept & settings.model_fields_set)
    robust, norm = f"{name}+pgd", {"norm": settings.norm} if settings.norm != "linf" else {}
    own = options.given(name) | {"eps": eps_label(eps)} | norm
    given |= {"model": [robust], "option": [f"{robust}.{key}={value}" for key, value in own.items()]}
    return shlex.join(
        ["rsbench", "run", *as_flags(given | norm | {"eps": f"0,{eps_label(eps)}"}), "--out", "runs/robust"]
    )
