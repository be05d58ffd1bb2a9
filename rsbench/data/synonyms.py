"""``--synonyms`` and ``--keep`` as a `Lexicon`: from a user's table, or from WordNet."""

import io
import json
import warnings
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from rsbench.core.errors import InputError, import_extra, summary
from rsbench.core.lexicon import WORDNET, Lexicon, plain_form

MAX_BYTES = 2**27
SYSTEM_WORDNET = Path("/usr/share/wordnet")  # of wordnet-base, on Debian and Ubuntu
_LEXICOGRAPHER_FILES = 45
_FORM = 'It must map each word to a list of words, as {"good": ["fine", "great"]}.'


def lexicon_of(synonyms: Any, keep: Sequence[str], data_root: Path) -> Lexicon:
    """``synonyms`` is a mapping, the path of a JSON file, or None. WordNet is opened only when a word is looked up."""
    kept = tuple(sorted({plain_form(word.strip()) for words in keep for word in words.split(",") if word.strip()}))
    if synonyms is None:
        return Lexicon(WORDNET, kept, partial(_in_wordnet, data_root))
    if isinstance(synonyms, Mapping):
        return Lexicon.of_table(_checked(synonyms, "synonyms"), kept)
    path = Path(synonyms)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES // 2**20} MiB")
        table = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the synonyms in {path} as JSON ({summary(error)}). {_FORM}") from error
    return Lexicon.of_table(_checked(table, path.name), kept)


def _checked(table: Any, name: str) -> dict[str, list[str]]:
    if not isinstance(table, Mapping) or not table:
        raise InputError(f"{name} holds no table of synonyms. {_FORM}")
    found: dict[str, list[str]] = {}
    for word, others in table.items():
        is_list = isinstance(others, list | tuple | set | frozenset)
        if not is_list or not all(isinstance(one, str) and one.strip() for one in (word, *others)):
            raise InputError(f"{name} has {others!r:.60} for {word!r:.40}. {_FORM}")
        known = found.setdefault(plain_form(word.strip()), [])
        known[:] = sorted({*known, *(one.strip() for one in others)})
    return found


@cache
def _in_wordnet(data_root: Path, word: str) -> list[str]:
    """The other one-word lemmas of those senses of the word that occur in WordNet's tagged corpus.

    Rarer senses would turn "a" into "angstrom". An inflected form has no candidates, since lemmas would not fit there.
    """
    senses = [lemma.synset() for lemma in _wordnet(data_root).lemmas(word) if lemma.count() and lemma.name().islower()]
    return sorted({name for sense in senses for name in sense.lemma_names() if name.isalpha() and name.islower()})


@cache
def _wordnet(data_root: Path) -> Any:
    nltk = import_extra("nltk", "hf")

    class Reader(nltk.corpus.reader.WordNetCorpusReader):  # type: ignore[name-defined]
        """It does without the two files that Debian leaves out, and that no synonym needs."""

        def open(self, file: str) -> Any:
            if file == "lexnames":
                return io.StringIO("".join(f"{k} file.{k} 0\n" for k in range(_LEXICOGRAPHER_FILES)))
            return super().open(file)

        def map_wn(self, version: str = "") -> None:
            return None

    is_installed = (SYSTEM_WORDNET / "data.noun").exists()
    folder = SYSTEM_WORDNET if is_installed else data_root.absolute() / "nltk"
    nltk.data.path.append(str(folder))  # it reads nowhere else
    try:
        if not is_installed and not (folder / "corpora/wordnet.zip").exists():
            nltk.download(WORDNET, str(folder), quiet=True, raise_on_error=True, print_error_to=io.StringIO())
        root = str(folder) if is_installed else nltk.data.find("corpora/wordnet.zip/wordnet/", [str(folder)])
        with warnings.catch_warnings(action="ignore"):  # of other languages, which it lacks
            return Reader(root, None)
    except (OSError, ValueError, LookupError) as error:
        raise InputError(
            f"Cannot get WordNet, which gives the default synonyms ({summary(error)}). Install the system package "
            "wordnet-base, or give your own as --synonyms FILE.json."
        ) from error
