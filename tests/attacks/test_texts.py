import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import rsbench
from rsbench.core.domain import Domain
from rsbench.core.texts import decoded, encoded
from rsbench.data.synonyms import SYSTEM_WORDNET, lexicon_of
from rsbench.report.paper.changes import marked
from rsbench.threats import Typos, Words
from rsbench.threats.text import NEIGHBOURS, changed, count_of, every_way

WORDS = [a + b + c for a in "bdfg" for b in "aeiou" for c in "lmn"]


class BagOfWords:
    def __init__(self, n_classes, seed=0):
        random = np.random.default_rng(seed)
        self.weights = dict(zip(WORDS, random.normal(size=(len(WORDS), n_classes)), strict=True))
        self.synonyms = {word: random.choice(WORDS, random.integers(3)).tolist() for word in WORDS}
        self.texts = [" ".join(random.choice(WORDS, random.integers(3, 25))) + "." for _ in range(60)]
        self.nothing, self.asked = np.zeros(n_classes), Counter()
        self.labels = self(self.texts).argmax(1)
        for word, others in self.synonyms.items():  # so that one change seldom does
            others[:] = [
                one for one in others if np.abs(self.weights[one] - self.weights[word]).max() < 1 + n_classes / 8
            ]

    def __call__(self, texts):
        self.asked.update(texts)
        words = (re.findall(r"\w+", text.lower()) for text in texts)
        return np.array([sum((self.weights.get(word, self.nothing) for word in own), self.nothing) for own in words])

    def fewest_changes(self, variants):
        """For each other class, the words with the largest gains come first."""
        found = []
        for text, label in zip(self.texts, self.labels, strict=True):
            leads = {word: own - own[label] for word, own in self.weights.items()}
            words = re.findall(r"\w+", text)
            gains = [
                np.max([leads.get(one, self.nothing) for one in (word, *variants(word))], 0) - leads[word]
                for word in words
            ]
            reach = sum(leads[word] for word in words) + np.sort(gains, 0)[::-1].cumsum(0)
            is_wrong = (np.delete(reach, label, 1) >= 0).any(1)
            found.append(1 + is_wrong.argmax() if is_wrong.any() else np.inf)
        return np.array(found)


def curve(result, attack="worst-case"):
    return result.accuracy.query("attack == @attack")["correct"].tolist()


@pytest.mark.parametrize("n_classes", [2, 3, 12])
@pytest.mark.parametrize("form", ["tensor", "probabilities", "lists"])
def test_the_curve_of_a_bag_of_words_is_the_closed_form(n_classes, form):
    bag = BagOfWords(n_classes)
    model = {
        "tensor": lambda texts: torch.tensor(bag(texts)),
        "probabilities": lambda texts: torch.tensor(bag(texts)).softmax(1).numpy(),
        "lists": lambda texts: bag(texts).tolist(),
    }[form]
    found = rsbench.evaluate(model, bag.texts, bag.labels, "0:5:1", synonyms=bag.synonyms)
    expected = [(bag.fewest_changes(bag.synonyms.get) > k).sum() for k in range(6)]
    assert curve(found) == curve(found, "adaptive") == expected and expected[1] > expected[3] > 0
    assert all(60 > curve(found, weaker)[3] >= expected[3] for weaker in ("noise", "greedy"))
    wrong = bag(found.adversarial(2)).argmax(1) != bag.labels
    assert (~wrong).sum() == expected[2]


def test_the_curve_under_typos_is_the_closed_form_and_is_proved():
    bag = BagOfWords(2)
    bag.texts, bag.labels = [text[:23].rpartition(" ")[0] for text in bag.texts[:12]], None
    bag.labels = bag(bag.texts).argmax(1)
    expected = [(bag.fewest_changes(lambda word: Typos.variants(word, None)) > k).sum() for k in range(3)]
    assert curve(rsbench.evaluate(bag, bag.texts, bag.labels, "0:2", norm="typos", effort="thorough")) == expected


def test_no_changed_text_is_asked_about_twice_but_by_the_judge():
    bag = BagOfWords(2)
    found = rsbench.perturb(bag, bag.texts, bag.labels, 3, synonyms=bag.synonyms)
    probes = {*bag.texts, *(text[1:] + text[0] for text in bag.texts)}
    again = {text for text, count in bag.asked.items() if count > 1 and text not in probes}
    assert again == {text for text, broken in zip(found.x, found.success, strict=True) if broken}


@pytest.mark.parametrize(
    ("other", "size"),
    [
        ("A Good, GOOD film; isn't it sci-fi?", 0),
        ("A Fine, GOOD film; isn't it sci-fi?", 1),
        ("A Very nice, FINE motion picture; isn't it fantasy?", 4),
        ("A fine, GOOD film; isn't it sci-fi?", np.inf),
        ("A Fine GOOD film; isn't it sci-fi?", np.inf),
        ("A Good, GOOD film; is it sci-fi?", np.inf),
        ("A Good, GOOD film; isn't it sci-fi? ", np.inf),
        ("", np.inf),
    ],
)
def test_the_judge_counts_words_and_keeps_case_punctuation_and_kept_words(other, size):
    table = {"good": ["fine", "very nice"], "Film": ["motion picture"], "isn't": ["is"], "sci-fi": ["fantasy"]}
    domain = Domain(lexicon=lexicon_of(table, ["not,Isn’t"], Path()))
    assert Words.size(encoded([other]), encoded(["A Good, GOOD film; isn't it sci-fi?"]), domain).item() == size


def test_a_word_gets_one_typo_of_the_four_kinds():
    domain, typos = Domain(lexicon=lexicon_of(None, ["it"], Path())), {*Typos.variants("Cat", None)}
    assert sorted(NEIGHBOURS["g"]) == sorted("ftyhbv") and sorted(NEIGHBOURS["a"]) == sorted("qwsz")
    assert {"aCt", "Ct", "Caat", "Cazt", "Cats", "Vat", "Cay"} <= typos and not {"Cap", "tCa", "C"} & typos
    sizes = Typos.size(encoded(["ct it 12", "ct i 12", "cat it 1", "t it 12"]), encoded(["cat it 12"] * 4), domain)
    assert sizes.tolist() == [1, np.inf, np.inf, np.inf]
    choices = Typos.choices("да 😀 no", domain)
    assert count_of(choices, 2) == len([*every_way(choices, 2)]) and "ад 😀 no" in {
        changed("да 😀 no", [one]) for one in choices[0]
    }


def test_any_text_survives_the_trip_through_a_tensor():
    texts = ["", "\0a\0", "😀 naïve नमस्ते 你好", "\ud800", "x" * 5000]
    assert decoded(encoded(texts)) == texts


def test_proofs_settle_every_text_of_a_bag_of_words_and_find_what_attacks_miss():
    bag = BagOfWords(3)
    found = rsbench.certify(bag, bag.texts, bag.labels, "0:2", synonyms=bag.synonyms).certified
    expected = [(bag.fewest_changes(bag.synonyms.get) > k).sum() for k in range(3)]
    assert found["certified"].tolist() == expected and not found["undecided"].any()

    def hidden(texts):
        return np.array([[1.0, 2.0 * (text == "x b y d z")] for text in texts])

    table = {"a": [*"pqrstuvwx"], "c": [*"pqrstuvwy"], "e": [*"pqrstuvwz"]}
    found = rsbench.certify(hidden, ["a b c d e"], [0], "2,3", synonyms=table)
    assert found.certified["certified"].tolist() == [1, 1, 0] and not found.certified["undecided"].any()
    slow = rsbench.certify(
        bag,
        [" ".join(WORDS)],
        bag([" ".join(WORDS)]).argmax(1),
        40,
        synonyms={w: [w.upper(), w.title()] for w in WORDS},
    )
    assert slow.certified["undecided"].tolist() == [0, 1]


def test_targets_and_abstention_count_only_their_own_successes():
    bag = BagOfWords(3)
    aimed = rsbench.perturb(bag, bag.texts, bag.labels, 3, synonyms=bag.synonyms, toward=1)
    assert aimed.success.sum() > (bag.labels == 1).sum() and (bag(aimed.x).argmax(1)[aimed.success] == 1).all()
    plain = rsbench.perturb(bag, bag.texts, bag.labels, 3, synonyms=bag.synonyms)
    sure = rsbench.perturb(bag, bag.texts, bag.labels, 3, synonyms=bag.synonyms, score="msp", reject_above=0.2)
    probs = torch.tensor(bag(sure.x)).softmax(1)[sure.success]
    assert 0 < sure.success.sum() < plain.success.sum() and (probs.amax(1) >= 0.8).all()


def test_uncertainty_is_pushed_to_its_extreme_and_everything_verifies_and_exports():
    bag, others = BagOfWords(2), BagOfWords(2, seed=1).texts
    settings = {"synonyms": bag.synonyms, "out": "out", "save_adversarial": True, "name": "bag"}
    attacked = rsbench.evaluate(bag, bag.texts, bag.labels, "0:2", **settings)
    found = rsbench.uncertainty(bag, bag.texts, bag.labels, "0:2", ood=others, score="entropy", **settings)
    domain, inside = Domain(lexicon=lexicon_of(bag.synonyms, (), Path())), np.abs(np.diff(bag(bag.texts)))
    for eps, auroc in found.ood.set_index("eps")["auroc"].items():
        ways = [
            [changed(text, one) for k in range(int(eps) + 1) for one in every_way(Words.choices(text, domain), k)]
            for text in others
        ]
        surest = np.array([np.abs(np.diff(bag(own))).max() for own in ways])
        assert auroc == pytest.approx((surest < inside).mean(), abs=0.002)
    assert rsbench.verify("out", model=bag).ok
    (file,) = rsbench.export("out")
    assert pd.read_csv(file)["text"].tolist() == attacked.adversarial()
    assert " → " in rsbench.write_report("out").read_text()


def test_changes_are_marked():
    assert marked("A good <b> film.", "A fine <b> flm.") == "A [good → fine] <b> [film → flm]."
    assert len(marked("so " * 999 + "good", "so " * 999 + "bad")) < 150


def test_a_scikit_learn_pipeline_takes_a_file_of_texts_and_its_own_class_names(cli):
    bag = BagOfWords(2)
    pd.DataFrame({"review": bag.texts, "mood": np.array(["sad", "glad"])[bag.labels]}).to_csv("reviews.csv")
    Path("synonyms.json").write_text(json.dumps(bag.synonyms), "utf-8-sig")
    Path("mine.py").write_text(
        "import pandas, sklearn.feature_extraction.text as t, sklearn.naive_bayes as n, sklearn.pipeline as p\n"
        "def bayes():\n"
        "    rows = pandas.read_csv('reviews.csv')\n"
        "    return p.make_pipeline(t.CountVectorizer(), n.MultinomialNB()).fit(rows['review'], rows['mood'])\n"
    )
    flags = ["--data", "reviews.csv", "--text", "review", "--target", "mood", "--synonyms", "synonyms.json"]
    cli("attack", "--model", "mine.py:bayes", *flags, "--save-adversarial", "--out", "out")
    worst = pd.read_csv("out/accuracy.csv").query("attack == 'worst-case'")
    assert worst["eps"].tolist() == [0, 1, 2, 3] and worst["correct"].iloc[0] > 50 > worst["correct"].iloc[-1]
    cli("verify", "--out", "out")
    assert "bayes: " in cli("predict", "bal dem//", "--out", "out")
    assert "UNFINISHED" in cli("attack", "--out", "out", "--norm", "typos", "--max-queries", 2000)


@pytest.fixture
def classifier():
    transformers = pytest.importorskip("transformers")
    vocabulary = {word: k for k, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=65, max_position_embeddings=12, initializer_range=0.5, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained("mine")
    transformers.BertTokenizer(vocabulary).save_pretrained("mine")
    return transformers.pipeline("text-classification", "mine", device="cpu")


def test_a_pipeline_and_its_folder_are_exact_at_one_word_and_skip_what_they_do_not_read(classifier):
    bag = BagOfWords(2)
    texts = [*bag.texts[:20], "", "😀😀", "это не по-английски", "bal " * 20_000]
    labels = [one["label"] for one in classifier(texts, truncation=True, max_length=12)]
    found = rsbench.evaluate(classifier, texts, labels, 1, attack="adaptive", synonyms=bag.synonyms)
    domain, survivors = Domain(lexicon=lexicon_of(bag.synonyms, (), Path())), 0
    for text, label in zip(texts, labels, strict=True):
        trials = [text, *(changed(text[:200], one) for one in every_way(Words.choices(text[:200], domain), 1))]
        survivors += all(one["label"] == label for one in classifier(trials, truncation=True, max_length=12))
    assert curve(found) == [survivors] and survivors < len(texts)
    assert found.cost.set_index("attack")["forwards"]["adaptive"] < 12 * len(texts)
    assert all(words in str(found) for words in ("longer than it reads", "No word may change in"))
    pd.DataFrame({"text": texts[:20], "label": labels[:20]}).to_csv("texts.csv")
    settings = {"data": "texts.csv", "text": "text", "target": "label", "synonyms": bag.synonyms, "eps": 1}
    assert curve(rsbench.attack(model="hf:mine", **settings)) == [(found.samples["broken_at"][:20].isna()).sum()]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"x": "one text"}, "list of texts"),
        ({"x": ["bal", None]}, r"x\[1\] is None"),
        ({"x": ["bal", "x" * 100_001]}, "limit is 100,000"),
        ({"x": ["你好", "😀"]}, "No word of these texts may change"),
        ({"keep": ["bal", "dem"]}, "No word of these texts may change"),
        ({"eps": 0.5}, "no whole number"),
        ({"norm": "linf", "eps": 0.1}, "words or typos"),
        ({"attack": "pgd"}, "noise, greedy, adaptive"),
        ({"synonyms": {"bal": "dem"}}, "list of words"),
        ({"synonyms": "absent.json"}, "Cannot read the synonyms"),
        ({"model": lambda texts: [{"label": "A", "score": 1}] * len(texts)}, "a number for each class"),
        ({"model": torch.nn.Linear(2, 2)}, "fails on a list of texts"),
        ({"x": torch.rand(2, 4), "model": torch.nn.Linear(4, 2), "norm": "words", "synonyms": None}, "are no texts"),
    ],
)
def test_bad_input_is_refused_with_its_cause(changes, cause):
    call = {"model": BagOfWords(2), "x": ["bal", "dem"], "y": [0, 1], "eps": 1, "synonyms": {"bal": ["dem"]}}
    with pytest.raises(rsbench.InputError, match=cause):
        rsbench.evaluate(**call | changes)


@pytest.mark.slow
@pytest.mark.skipif(not SYSTEM_WORDNET.exists(), reason="wordnet-base is not installed")
def test_wordnet_gives_the_default_synonyms():
    lexicon = lexicon_of(None, (), Path())
    assert "Movie" in lexicon.synonyms("Film") and not lexicon.synonyms("a") and not lexicon.synonyms("films")
