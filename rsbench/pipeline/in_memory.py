"""The attack, audit, uncertainty and certify stages for a model and data that are already in memory."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rsbench.config.fields import plain, traits_of
from rsbench.config.request import Request
from rsbench.core.errors import InputError, unknown
from rsbench.data.dataset import as_pixels
from rsbench.inputs.in_memory import Passed
from rsbench.pipeline.command import Command
from rsbench.pipeline.planning import in_its_task, plan, run_here
from rsbench.pipeline.registry import settings_of
from rsbench.runners.examples import gathered
from rsbench.storage.store import MemoryStore

_FURTHER_KEYWORDS = ("name", "limit", "standardised", "validation", "accept")


def keywords_of(name: str) -> list[str]:
    known = [key for group in settings_of(name).values() for key, field in group.items() if traits_of(field).in_memory]
    return [*known, *_FURTHER_KEYWORDS, "train"] if name == "uncertainty" else [*known, *_FURTHER_KEYWORDS]


def run_in_memory(name: str, model: Any, x: Any, y: Any, eps: Any, /, out: Any = None, **keywords: Any) -> Any:
    known = keywords_of(name)
    if strange := keywords.keys() - {*known}:
        raise unknown("keyword", min(strange), dict.fromkeys([*known, "out"]))
    if keywords.get("save_adversarial") and out is None:
        raise InputError("save_adversarial needs a folder to save into. Pass out=...")
    if np.ndim(plain(keywords.get("toward"))):
        raise InputError("toward takes one class, next or random, and no target for each sample.")
    passed = Passed(model, x, y, keywords)
    keywords |= {"eps": eps, "data": "tensors", "device": passed.device.type}
    keywords |= {"audit_limit": keywords.get("limit")} if name == "audit" else {}
    request = Request(keywords, out and Path(out), None, forget=True, store=None if out else MemoryStore())
    request.objects |= passed.named
    return _run(name, passed, request) if isinstance(x, Iterator) else in_its_task(partial(_run, name, passed), request)


def _run(name: str, passed: Passed, request: Request) -> Any:
    Command(name, request)  # which checks the settings before the model is called
    with request.budget.or_refusal(), passed.opened(request.settings, name, request.budget) as given:
        context, stages = plan(Command(name, request, given=given))
        result, stage, found = run_here(context, stages, remember=False), stages[-1], {}
        for slot in context.datasets() if given.keeps_examples else ():
            runner = stage.runner(*slot)  # type: ignore[attr-defined]
            grid, clean = replace(runner.grid, domain=runner.dataset.domain), as_pixels(runner.test.images())
            examples = gathered(context.store, runner.listed(), context.settings.norm, grid, clean)
            found[slot] = given.given.like(passed.x, examples, runner.test.index, passed.takes_tensors)
        return replace(result, examples=found.__getitem__) if found else result
