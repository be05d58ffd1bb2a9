"""``rsbench verify``: re-checking every break that a run folder claims, with no attack and no data set."""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.goals import MISCLASSIFICATION
from rsbench.attacks.ledger import credited
from rsbench.attacks.registry import GOALS
from rsbench.commands.verify_scores import check_scores, check_tables
from rsbench.config.settings import PASSED_RULE, PASSED_SYNONYMS
from rsbench.core.classifier import Classifier, margin_against
from rsbench.core.compute import Batcher, device_of, resolve_device
from rsbench.core.constraints import Rule
from rsbench.core.domain import Domain
from rsbench.core.errors import InputError
from rsbench.core.lexicon import WORDNET
from rsbench.core.user_code import load_function
from rsbench.data.dataset import Split, as_pixels
from rsbench.data.layout import Layout
from rsbench.data.possible_rows import users_rule
from rsbench.data.synonyms import lexicon_of
from rsbench.data.units import OwnUnits
from rsbench.inputs import external
from rsbench.inputs.scores import Functions, users_scores
from rsbench.models.external.adapters import as_module
from rsbench.models.external.examine import examine
from rsbench.models.external.loaders import row_name
from rsbench.models.external.modes import borrowed
from rsbench.models.external.spec import ModelSpec
from rsbench.models.external.wrapper import Wrapped
from rsbench.report.claims import BORDER, Verification, settle
from rsbench.runners.breaks import claimed_eps, eps_holding, grid_of
from rsbench.runners.checkpoints import restore
from rsbench.runners.examples import given_values
from rsbench.storage import keys
from rsbench.storage.folder import RunFolder
from rsbench.storage.store import Entry, Store
from rsbench.threats import NORMS, ThreatGrid

log = logging.getLogger(__name__)
_TABLES = {"attack": ".", "audit": "audit", "certify": "certify", "uncertainty": "."}
_SAVE = "Run 'rsbench attack --save-adversarial' with this --out first."


def verify(
    out: str | Path,
    model: Any = None,
    weights: str | Path | None = None,
    device: str = "auto",
    batch_size: int = 256,
    competitor: str | Path | None = None,
    score: Any = None,
    valid: Callable[[Any], Any] | str | None = None,
) -> Verification:
    """Check the tables in ``out`` against its witnesses. Writes nothing.

    Competitors come from the folder. A user's model comes from where the manifest says it was, unless
    ``model`` (the object itself, or factories), ``weights``, the file ``competitor`` or the functions ``score`` and
    ``valid`` say otherwise.
    """
    folder = RunFolder.finished(out)
    stages = {name: stage for name, stage in folder.stages.items() if stage["settings"]["save_adversarial"]}
    if "uncertainty" in stages and not stages["uncertainty"]["has_witnesses"]:
        log.warning("Attacks on uncertainty are not checked. 'rsbench uncertainty --save-adversarial' saves theirs.")
        del stages["uncertainty"]
    stages = {name: stage for name, stage in stages.items() if not stage.get("smoothing")}  # which saves none
    if not (stages := {name: stage for name, stage in stages.items() if name in _TABLES and stage["models"]}):
        raise InputError(f"{folder.path} holds no saved adversarial examples. {_SAVE}")
    model = model if model is None or isinstance(model, str | list | tuple) else as_module(model)
    place = device_of(model) if isinstance(model, nn.Module) else resolve_device(device)
    claims = []
    changed = [file for name in folder.stages for file in folder.changed(name) if file.endswith(".csv")]
    problems = [f"{file} is gone, cut off or changed. Repeat the command that wrote it." for file in changed]
    for name, stage in sorted(stages.items()):
        checker = _Checker(folder.store, stage, place, Batcher(batch_size), str(competitor or ""), score, valid)
        found: list[Any] = []
        for listed in stage["models"]:
            with borrowed(model) if isinstance(model, nn.Module) else contextlib.nullcontext():
                if (classifier := checker.load(listed, model, weights)) is not None:
                    deployed = DeployedModel(
                        classifier, stage["settings"]["draws"], checker.batcher, torch.empty(0, device=place)
                    )
                    if name == "uncertainty":
                        found.append(
                            check_scores(folder.store, listed, deployed, checker.grid(stage["eps"]), checker.scores)
                        )
                    else:
                        found += checker.evidence(listed, deployed)
        if name == "uncertainty":
            settled = check_tables(folder.path, found, checker.grid(stage["eps"]), checker.problems)
        else:
            settled = settle(folder.path / _TABLES[name], found, checker.problems, stage.get("follows_ledger", True))
        claims.append(settled.claims.assign(stage=name))
        problems += settled.problems
    return Verification(pd.concat(claims, ignore_index=True), tuple(dict.fromkeys(problems)))


@dataclass
class _Checker:
    store: Store
    stage: dict[str, Any]
    device: torch.device
    batcher: Batcher
    competitor: str
    score: Any
    valid: Callable[[Any], Any] | str | None
    problems: list[str] = field(default_factory=list)

    def _shards(self, listed: dict[str, Any]) -> list[dict[str, Any]]:
        return self.store.require(keys.SHARDS, listed["test"]).card["shards"]

    def grid(self, eps: list[str]) -> ThreatGrid:
        return replace(grid_of(self.stage, eps), domain=self._domain)

    @cached_property
    def _layout(self) -> Layout | None:
        layout = Layout.from_record(self.stage["data"])
        if odd := [column.name for column in (layout.columns if layout else ()) if not column.is_exact]:
            raise InputError(
                f"A run folder cannot hold the values of the column {odd[0]!r}. Give it as text, and attack again."
            )
        return layout

    @cached_property
    def _domain(self) -> Domain:
        """With the synonyms, or the user's own rule, of which a manifest has only the name."""
        data, domain = self.stage["data"], Domain.from_record(self.stage["data"])
        if named := domain.lexicon:
            has_table = named.source not in (WORDNET, PASSED_SYNONYMS)
            table = self.store.require(keys.SYNONYMS, named.source).card["table"] if has_table else None
            return replace(domain, lexicon=lexicon_of(table, named.keep, Path("data")))
        if not domain.constraint(Rule):
            return domain
        if (valid := self.valid or self.stage["settings"]["valid"]) == PASSED_RULE:
            raise InputError("This run's rule for possible rows was passed from Python. Give it as --valid.")
        units = OwnUnits(data.get("scale"), given_values(self.store, self.stage, self.stage["models"][0]), self._layout)
        rule = users_rule(valid, units, tuple(data["shape"]))
        return replace(domain, constraints=tuple(rule if isinstance(one, Rule) else one for one in domain.constraints))

    def _clean(self, key: str) -> tuple[Tensor, Tensor]:
        entry = self.store.get(keys.IMAGES, key)
        if entry is not None:
            images, labels = entry.tensors["images"], entry.tensors["labels"]
            if Split(np.arange(len(labels)), labels, images.__getitem__).fingerprint == key:
                return as_pixels(images, self.device), labels
        raise InputError(f"The clean images in {self.store.root} are missing or were changed. {_SAVE}")

    def load(self, listed: dict[str, Any], given: Any, weights: str | Path | None) -> Classifier | None:
        """The listed model, or None and a problem if its weights are not those that were attacked."""
        if "checkpoint" in listed:
            entry = self.store.get(keys.CHECKPOINTS, listed["checkpoint"])
            is_same = entry and entry.card["sha256"] == listed["weights"]
            file = self.competitor or listed.get("file")
            model = restore(entry, self.device, file=file) if entry and is_same else None
        else:
            read_as = listed["read_as"]
            spec = replace(ModelSpec.from_record(read_as), scores=self._scores_in(read_as))
            spec = replace(spec, given=given_values(self.store, self.stage, listed), layout=self._layout)
            module = given if isinstance(given, nn.Module) else self._build(listed, given, weights)
            sample = self._clean(self._shards(listed)[0]["images"])[0][:4]
            seen = examine(module, spec, sample, read_as["classes"], self._domain)
            seen.model.draws_as_copies = read_as.get("draws_as_copies", False)  # which decides the draws
            if isinstance(seen.model, Wrapped):
                seen.model.decides = "decides_by" in read_as
            seen.model.depends_on_batch |= seen.model.draws_as_copies
            model = seen.model if seen.weights == listed["weights"] else None  # type: ignore[assignment]
        if model is None:
            self.problems += ["The weights of {name} (seed {seed}) are not those that were attacked.".format(**listed)]
        return model

    @cached_property
    def scores(self) -> Functions:
        """The user's own. Those that are given now take the places of the run's, in order."""
        asked = [one for one in self.stage["settings"]["score"] or () if ":" in one]
        given = [*self.score] if isinstance(self.score, list | tuple) else [*filter(None, [self.score])]
        functions = [load_function(one, "score")[0] if isinstance(one, str) else one for one in given]
        return users_scores(asked, dict(zip(asked, functions, strict=False)))

    def _scores_in(self, read_as: dict[str, Any]) -> Functions | None:
        return {name: self.scores[name] for name in read_as["score_name"].split(",")} if "score" in read_as else None

    def _build(self, listed: dict[str, Any], given: Any, weights: str | Path | None) -> nn.Module:
        specs = [given] if isinstance(given, str) else list(given or [])
        alone = len({model["name"] for model in self.stage["models"] if "checkpoint" not in model}) == 1
        spec = next((spec for spec in specs if alone or row_name(spec) == listed["name"]), listed.get("factory"))
        if spec is None:
            raise InputError(
                f"{listed['name']} was attacked from Python. Give --model: FILE.py:factory, or in Python the object."
            )
        log.info("Building %s from %s.", listed["name"], spec)
        file = weights or listed.get("weights_file")
        return external.rebuilt(listed, spec, str(file) if file else None, self.device)

    def evidence(self, listed: dict[str, Any], model: DeployedModel) -> Iterator[pd.DataFrame]:
        """Rows of (model, seed, attack, index, label, eps, status, lead, sole): each clean image, then each witness.

        ``sole`` says that its attack ran with one set of settings only, which are therefore those of the tables.
        """
        shards, who = self._shards(listed), {"model": listed["name"], "seed": listed["seed"]}
        starts = np.cumsum([0, *(len(shard["index"]) for shard in shards[:-1])])
        own = zip(listed["subjects"], (shard["images"] for shard in shards), starts, strict=True)
        indices = pd.Series([index for shard in shards for index in shard["index"]])
        for subject, images, start in (*own, *listed["overlapping"]):
            x, labels = self._clean(images)
            index = indices.reindex(range(start, start + len(x)), fill_value=-1).to_numpy()
            samples = pd.DataFrame({"index": index, "label": labels})
            yield samples.assign(**who, attack="", eps=0.0, sole=True, **_weigh(model, x, labels))
            for norm in NORMS:
                namespace = keys.of_subject(keys.WITNESSES, subject, norm, listed["seed"])
                entries = {key: self.store.get(namespace, key) for key in self.store.list_keys(namespace)}
                runs = Counter(entry.card["attack"] for entry in entries.values() if entry)
                for key, entry in entries.items():
                    if entry is None:
                        self.problems += [
                            f"The witnesses in {self.store.root / namespace / key}.safetensors were changed."
                        ]
                    elif len(entry.tensors["rows"]):
                        sole = runs[entry.card["attack"]] == 1 and subject in listed["subjects"]
                        for rows, found in self._witnesses(model, entry, norm, x, labels):
                            yield samples.iloc[rows.numpy()].assign(**who, **{"sole": sole} | found)

    def _witnesses(
        self, model: DeployedModel, entry: Entry, norm: str, x: Tensor, labels: Tensor
    ) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        """Each counts for its attack at the ε that it claims, and for the worst case at any ε that holds it.

        Examples that were stored without their sizes are in no table but that of their own claim.
        """
        rows, points, attack = entry.tensors["rows"], entry.tensors["points"].to(self.device), entry.card["attack"]
        z = entry.tensors.get("parameters", points).to(self.device)
        points = NORMS[norm].apply(x[rows], z)
        own, claimed = self.stage["settings"]["norm"], np.full(len(rows), np.inf)
        if norm == own:
            inside = self.grid(entry.card["eps"]).contains(z, x[rows], entry.tensors["levels"]).cpu()
            claimed = claimed_eps(entry)
            found = _weigh(model, points, labels[rows], attack, inside, entry.tensors.get("targets"))
            yield rows, {"attack": attack, "eps": claimed, **found}
        if keys.size(own) in entry.tensors:
            grid = self.grid(self.stage["eps"])
            eps = eps_holding(grid.norm.size(z if norm == own else points, x[rows], grid.domain), grid)
            if (lower := torch.from_numpy(eps < claimed)).any():
                found = _weigh(model, points[lower], labels[rows[lower]], name := credited(attack, norm))
                yield rows[lower], {"attack": name, "eps": eps[lower.numpy()], "sole": False, **found}


def _weigh(
    model: DeployedModel,
    points: Tensor,
    labels: Tensor,
    attack: str = "",
    inside: Tensor | bool = True,
    targets: Tensor | None = None,
) -> dict[str, np.ndarray]:
    """With no ``attack`` they are clean samples, which count against the model also if it rejects them."""
    log_probs, excess = (part.cpu() for part in model.answers(points))
    goal = GOALS.get(attack.partition("@")[2], MISCLASSIFICATION)
    reached = goal.lead(log_probs, labels) if targets is None else -margin_against(log_probs, targets)
    wrong = torch.minimum(margin_against(log_probs, labels), reached).nan_to_num(
        torch.inf if targets is None else -torch.inf
    )
    lead = (wrong.fmin(-excess) if attack else wrong.fmax(excess)).numpy()
    status = np.select([~np.asarray(inside) | (lead <= -BORDER), lead < BORDER], ["false", "borderline"], "holds")
    return {"status": status, "lead": lead}
