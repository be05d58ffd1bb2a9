"""``adaptive`` beside TextAttack's searches, on the same sentences, candidates and model.

    python -m benchmarks.strength.text --sentences sst2-dev.csv --synonyms synonyms.json

It needs ``pip install textattack``. TextAttack gets batches that are padded only to their longest text, since its own
wrapper pads each to 512 tokens. The times are those of the processor, so run it on one thread.
"""

import json
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from transformers import pipeline

import rsbench
from benchmarks.support import harness
from rsbench.core.domain import Domain
from rsbench.core.texts import encoded
from rsbench.data.synonyms import lexicon_of
from rsbench.threats import Words
from rsbench.threats.text import changed

MODEL, MOST = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", 3


class Logits:
    """Counts the texts that it is given."""

    def __init__(self, classifier):
        self.classifier, self.model, self.passes = classifier, classifier.model, 0

    @torch.no_grad()
    def __call__(self, texts):
        self.passes += len(texts)
        return self.model(**self.classifier.tokenizer([*texts], padding=True, return_tensors="pt")).logits


def every_single(logits, text, label, domain):
    trials = [changed(text, [one]) for own in Words.choices(text, domain) for one in own]
    return 1 if trials and (logits(trials).argmax(1) != label).any() else np.inf


def textattack_search(make):
    import textattack
    from textattack.constraints.overlap import MaxWordsPerturbed
    from textattack.constraints.pre_transformation import RepeatModification

    def search(logits, text, label, domain):
        class Model(textattack.models.wrappers.ModelWrapper):
            model = logits.model

            def __call__(self, texts):
                return logits(texts).double().softmax(1).numpy()  # float32 would tie its surest answers

        class Swap(textattack.transformations.WordSwap):
            def _get_replacement_words(self, word):
                return domain.lexicon.synonyms(word)

        goal = textattack.goal_functions.UntargetedClassification(Model(), model_batch_size=64)
        rules = [RepeatModification(), MaxWordsPerturbed(max_num_words=MOST)]
        found = textattack.Attack(goal, rules, Swap(), make(textattack.search_methods)).attack(text, label)
        if found.perturbed_result.output == label:
            return np.inf
        return float(Words.size(encoded([found.perturbed_result.attacked_text.text]), encoded([text]), domain))

    return search


PEERS = {
    "every single substitution": lambda: every_single,
    "TextAttack: greedy by deletion": lambda: textattack_search(lambda methods: methods.GreedyWordSwapWIR("delete")),
    "TextAttack: beam of 8": lambda: textattack_search(lambda methods: methods.BeamSearch(8)),
}


def peer(name, logits, texts, labels, domain, file):
    """(each text's fewest changes, passes, seconds). They are kept in ``file``, so that a run resumes."""
    found = json.loads(file.read_text()) if file.exists() else {}
    search = None if found.keys() >= {*texts} else PEERS[name]()
    for text, label in zip(texts, labels, strict=True):
        if text not in found:
            logits.passes, started = 0, time.process_time()
            found[text] = search(logits, text, label, domain), logits.passes, time.process_time() - started
            file.write_text(json.dumps(found))
    sizes, passes, seconds = np.array([found[text] for text in texts]).T
    return sizes, passes.sum(), seconds.sum()


def ours(attack, classifier, texts, labels, synonyms):
    """The time is that of the whole call, with the checks of the model and the judge."""
    started = time.process_time()
    found = rsbench.evaluate(classifier, texts, labels, f"0:{MOST}", attack=attack, synonyms=synonyms)
    sizes = found.samples[found.samples["attack"] == attack]["broken_at"].fillna(np.inf).to_numpy()
    return sizes, found.cost["forwards"].sum(), time.process_time() - started


def main():
    flags = harness.parser(__doc__)
    flags.add_argument("--sentences", required=True, help="a CSV file with the columns text and target")
    flags.add_argument("--synonyms", required=True)
    flags.add_argument("--model", default=MODEL)
    flags.add_argument("--first", type=int, default=0)
    flags.add_argument("--count", type=int, default=200)
    flags.add_argument("--searches", nargs="+", default=["adaptive", "greedy", *PEERS])
    flags = flags.parse_args()
    table = pd.read_csv(flags.sentences)[flags.first :][: flags.count]
    logits = Logits(pipeline("text-classification", flags.model, device="cpu"))
    table = table[logits(table["text"]).argmax(1).numpy() == table["target"]]
    texts, labels, model = table["text"].tolist(), table["target"].tolist(), Path(flags.model).name
    domain, rows = Domain(lexicon=lexicon_of(flags.synonyms, (), flags.data_root)), []
    flags.cache.mkdir(parents=True, exist_ok=True)
    for name in flags.searches:
        if name in PEERS:
            file = flags.cache / f"text-{model}-{domain.lexicon.source[:8]}-{[*PEERS].index(name)}.json"
            sizes, passes, seconds = peer(name, logits, texts, labels, domain, file)
        else:
            sizes, passes, seconds = ours(name, logits.classifier, texts, labels, flags.synonyms)
        depth = 1 if name == "every single substitution" else MOST
        row = {"model": model, "first": flags.first, "n": flags.count, "right": len(texts), "search": name}
        row |= {f"survivors_{k}": int((sizes > k).sum()) for k in range(1, depth + 1)}
        rows.append(row | {"passes_per_text": round(passes / len(texts), 1), "seconds": round(seconds, 1)})
        print(rows[-1], flush=True)
    earlier = pd.read_csv(file) if (file := flags.out / "text.csv").exists() else None
    merged = pd.concat([earlier, pd.DataFrame(rows)]).drop_duplicates(["model", "first", "n", "search"], keep="last")
    print(harness.write(flags, "text", merged.convert_dtypes()).to_string())


if __name__ == "__main__":
    main()
