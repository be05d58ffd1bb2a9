"""Every setting, with its default, its checks and its help. Flags, files and Python keywords share these names.

None means that the default depends on the data or on other settings.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, JsonValue, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from rsbench.config import fields
from rsbench.config.fields import Grid, Line, Listed, Names, Section, Size, Text, Texts, Use, setting
from rsbench.core.choices import (
    MAX_SIDE,
    Augmentation,
    Background,
    Effort,
    Interpolation,
    Kind,
    NoiseKind,
    OptimiserName,
    TaskName,
)

_Output = Literal[
    "logits", "probs", "log-probs", "alpha", "evidence", "belief", "mass",
    "pre-evidence:softplus", "pre-evidence:relu", "pre-evidence:exp", "pre-evidence:elu",
]  # fmt: skip
_Percent = Annotated[float, Field(gt=0, le=100), AfterValidator(lambda value: value / 100 if value > 1 else value)]
_Seeds = Annotated[
    tuple[NonNegativeInt, ...], Listed, AfterValidator(fields.distinct), Field(min_length=1, max_length=1000)
]
_Method = Literal["umap", "tsne", "confusion", "umap+confusion", "tsne+confusion"]
_Weights = Annotated[tuple[NonNegativeFloat, ...], Listed, Field(min_length=3, max_length=3)]
_Means = Annotated[tuple[Annotated[float, fields.Fractional], ...], Listed]
_Scales = Annotated[tuple[Annotated[PositiveFloat, fields.Fractional], ...], Listed]
_Deviation = Annotated[NonNegativeFloat, fields.Fractional]


def kind_of(given: Mapping[str, Any]) -> Kind:
    return "text" if given.get("text") else "table" if given.get("target") else "image"


def _by_kind(**defaults: Any) -> Callable[[dict[str, Any]], Any]:
    return lambda given: defaults[kind_of(given)]


def _rate(given: dict[str, Any]) -> float:
    afresh = 0.02 if given.get("optimiser") == "muon" else 1e-3
    return (
        3e-5 if given.get("text") else 1e-4 if given.get("pretrained") and not given.get("freeze_backbone") else afresh
    )


_BATCH_SIZE = _by_kind(image=128, table=32, text=16)
_of_data = partial(setting, reset_by=("data",))
_of_rows = partial(_of_data, in_memory=True, may_vary=False)
_of_model = partial(setting, reset_by=("model",), in_memory=True)
_stage_eps = partial(setting, reset_by=("norm", "bounds", "eps"), takes_list=True)
_REGRESS = {"regress": Use()}
_OWN_SCORE = "For --reject-above: entropy (default), msp, or your FILE.py:function(outputs)."


class Data(Section):
    data: Text = setting(
        "digits",
        "NAME|PATH",
        "A name (default: digits), an .npz, .csv, .xlsx or .parquet file, or an image folder.",
        names="data",
        uses={"regress": Use("A table of numbers. Default: scikit-learn's diabetes data.", "FILE.csv", "diabetes")},
    )
    data_root: Text = setting(
        "data", "DIR", "Where named data sets are downloaded to. Default: data.", names="file", in_memory=True
    )
    limit: int | None = setting(None, "N", "Use only the first N test samples.", gt=0, in_memory=True)
    samples: Text | None = _of_data(None, "FILE", "A list of the test images to use, one a line.", names="file")
    cache: Text | None = setting(
        None, "DIR", "For a large folder's decoded images. Default: cache/ in --out.", names="file"
    )
    task: TaskName | None = _of_rows(
        None, "NAME", "classification, segmentation or multilabel. Default: as the labels' shape says."
    )
    ignore_label: int | None = _of_rows(None, "N", "For masks: the value of pixels that are not scored. Default: 255.")
    target: fields.Joined | None = _of_data(
        None,
        "COLUMN...",
        "For a table or texts: the column of the classes; or several columns of 0 and 1, for several labels.",
        may_vary=False,
        uses={"regress": Use("The column to predict.")},
    )
    text: Text | None = _of_data(None, "COLUMN", "For a .csv file of texts: their column.")
    ignore: Texts = _of_data(
        (), "COLUMN...", "For a table: a column that is not a feature.", fits="table", uses=_REGRESS
    )
    keep: Texts = _of_data(
        (),
        "NAME...",
        "For texts: words that attacks never change. For a table: a column that is a feature, though it looks like "
        "an ID.",
        fits=("table", "text"),
        in_memory=True,
        uses=_REGRESS,
    )
    bit_depth: int | None = _of_data(
        None, "N", "The bits that 16-bit image files use, such as 12.", ge=1, le=16, fits="image"
    )
    background: Background | None = _of_data(
        None, "white|black|ignore", "What lies behind transparent pixels; ignore drops the alpha channel.", fits="image"
    )
    decimal: Literal[".", ","] | None = _of_data(
        None, ".|,", "For a table: its decimal mark, if that is unclear.", fits="table", uses=_REGRESS
    )
    bounds: fields.Bounds | None = _of_data(
        None,
        "LOW,HIGH",
        "The range of valid inputs, or LOW:HIGH,LOW:HIGH,... for each feature; inf is no bound. Your model then gets "
        "an .npz or .csv file's values as they are, and ε is in their units.",
        in_memory=True,
        may_vary=False,
    )
    fixed: fields.Features = _of_data(
        (),
        "COLUMN...",
        "A feature that attacks may not move: its name, else its number.",
        in_memory=True,
        may_vary=False,
    )
    swaps: int = _of_rows(0, "K", "For a table: how many categories may change, at any ε above 0. Default: 0.", ge=0)
    categorical: fields.Features = _of_rows((), "COLUMN...", "For a table: a column of codes, which is a category.")
    one_hot: fields.Groups = _of_rows((), "A,B,C...", "For a table: 0/1 columns that form one category.")
    only_up: fields.Features = _of_rows((), "COLUMN...", "For a table: a column that may only rise.")
    only_down: fields.Features = _of_rows((), "COLUMN...", "For a table: a column that may only fall.")
    real: fields.Features = _of_rows(
        (),
        "COLUMN...",
        "For a table: a column of whole numbers that may move by any amount; '*' is all.",
        uses=_REGRESS,
    )
    valid: Text | None = _of_rows(
        None, "FILE.py:function", "For a table: says of each row of a data frame whether it is possible.", names="code"
    )
    synonyms: Text | None = _of_rows(
        None, "FILE.json", "For texts: the candidates of each word. Default: WordNet's.", names="file", fits="text"
    )
    max_tokens: int | None = _of_data(
        None,
        "N",
        "The tokens of each text that competitors and hf: models read. Default: 128, and the model's own limit.",
        ge=4,
        le=2**15,
        in_memory=True,
    )
    unknown: fields.Features = _of_data(
        (), "CLASSES...", "Leave these classes out of training, and test on them as OoD samples.", may_vary=False
    )
    test_share: float | None = setting(
        None,
        "SHARE",
        "The test share of data that has no test split. Default: 0.2.",
        gt=0,
        lt=1,
        uses={"regress": Use("Of the rows. Default: 0.1.", default=0.1)},
    )
    split: int = setting(0, "K", "The seed that chooses that test split. Default: 0.", ge=0, lt=2**32)
    splits: int | None = setting(
        None,
        "N",
        "Repeat on N such splits, and report the mean and deviation.",
        gt=0,
        le=1000,
        may_vary=False,
        uses={"regress": Use("How many of the standard random splits. Default: 5; papers use 20.", is_apart=True)},
    )


class ImageFiles(Section):
    resize: Size | None = _of_data(
        None, "N|HxW", "Resize the shorter side, or both. Default: as the model does.", fits="image"
    )
    crop: Size | None = _of_data(
        None, "N|HxW", "The centre that is kept after --resize. Default: as --resize.", fits="image"
    )
    interpolation: Interpolation | None = _of_data(
        None, "NAME", "nearest, bilinear (default), bicubic or lanczos.", fits="image"
    )
    classes: Text | None = _of_data(None, "FILE", "The class of each of the model's outputs, one a line.", names="file")


class InputsAndOutputs(Section):
    """How a user's trained model is fed and read: settings of a run, and of each model that it lists."""

    weights_key: Text | None = setting(
        None, "KEY", "Which weights, if the checkpoint has several, such as ema.", reset_by=("model",)
    )
    mean: _Means | None = _of_model(None, "R,G,B", "Subtracted from the pixels before your model sees them.")
    std: _Scales | None = _of_model(None, "R,G,B", "What the pixels are then divided by.")
    input_size: Size | None = _of_model(
        None, "N|HxW", "Images are resized to this inside your model, after the attack."
    )
    output: _Output | None = _of_model(
        None,
        "KIND",
        "What your model returns: logits, probs, log-probs, alpha, evidence, pre-evidence:relu|softplus|exp|elu, "
        "belief or mass. Default: logits or probs, whichever its outputs look like.",
    )
    output_key: Text | None = _of_model(None, "KEY", "The name or position of the class scores among several outputs.")
    focal_sets: Text | None = _of_model(
        None, "FILE", "For belief and mass: a JSON file of each output's classes.", names="file"
    )
    threshold: float | None = _of_model(
        None,
        "P",
        "For a model with one output: the probability above which it means class 1. Default: 0.5.",
        gt=0,
        lt=1,
    )
    loss: Text | None = _of_model(
        None, "FILE.py:function", "Your model's loss(outputs, labels), for pgd-own.", names="code"
    )
    reject_class: int | None = _of_model(
        None, "K", "The output by which your model abstains. That is not being fooled."
    )
    reject_above: float | None = _of_model(None, "U", "Your model abstains where the first --score is above this.")
    expect_clean: _Percent | None = setting(
        None, "A", "Stop unless the clean accuracy is this, as 0.93 or 93.", reset_by=("model", "data"), in_memory=True
    )


class ExternalModel(InputsAndOutputs):
    weights: Text | None = setting(
        None,
        "FILE",
        "For your own model: a .safetensors file or a PyTorch checkpoint.",
        names="file",
        reset_by=("model",),
    )


class ExternalModelConfig(InputsAndOutputs, ImageFiles):
    """One of ``[[models]]``."""

    factory: Text
    name: Text | None = None
    arguments: dict[str, JsonValue] = {}
    weights: Texts = ()

    @model_validator(mode="before")
    @classmethod
    def _spelled_as_flags(cls, values: Any) -> Any:
        return fields.with_underscores(values, "[[models]]") if isinstance(values, Mapping) else values


class Models(Section):
    model: Names | None = setting(
        None,
        "NAMES...",
        "From 'rsbench list' (default: cnn, rsnn, rsnn-mass, bnn, lb-bnn, ensemble, edl), or your own trained "
        "model as FILE.py:factory, package.module:factory, timm:NAME or hf:NAME.",
        names="code",
        uses={
            "active": Use("Competitors from 'rsbench list'. Default: edl.", default="edl"),
            "regress": Use("nig, gaussian, ensemble or mc-dropout. Default: all four.", is_apart=True),
        },
    )
    models: tuple[ExternalModelConfig, ...] = ()
    competitor: Names | None = setting(None, "FILE.py...", "A method of your own, to train beside ours.", names="file")
    seeds: _Seeds = setting((0,), "0,1,2", "Training and attacks are repeated for each. Default: 0.", in_memory=True)
    device: Literal["auto", "cpu", "cuda", "mps"] = setting(
        "auto", "auto|cpu|cuda|mps", "Default: auto.", in_memory=True, uses=_REGRESS
    )
    batch_size: int | None = setting(
        None,
        "N",
        "The most samples in a pass. Default: 128; MPS 256; CUDA, or tiny inputs, 512.",
        gt=0,
        in_memory=True,
        uses={"regress": Use("The most rows in a pass of the attack. Default: 8,192.", default=8192)},
    )


class Budgeting(Section):
    method: _Method = setting("umap+confusion", "NAME", "umap+confusion (default), tsne+confusion, or one of those.")
    sets: int | None = setting(
        None, "K", "How many focal sets (sets of two or more classes) RS-NN predicts. Default: twice the classes.", ge=0
    )
    extractor: str = setting(
        "cnn", "cnn|timm:NAME", "The network whose features are used to choose the focal sets.", fits="image"
    )
    add_set: fields.ClassLists = _of_data((), "cat,dog...", "A focal set to add to the K chosen ones.")


class Training(Section):
    backbone: str | None = setting(
        None,
        "NAME",
        "small-cnn, strided-cnn, tiny-cifar, fast-cifar, resnet18 to resnet152, timm:NAME, mlp, unet for "
        "masks, or hf:NAME for text. "
        "Default: fast-cifar for colour images, small-cnn for grey ones, mlp for tables, a small BERT for text.",
        names="code",
    )
    backbone_size: int | None = setting(
        None,
        "N",
        "Resize images to this inside the competitors.",
        ge=1,
        le=MAX_SIDE,
        fits="image",
        reset_by=("backbone",),
    )
    pretrained: bool = setting(
        False, "", "Start a timm backbone from its published weights.", fits="image", reset_by=("backbone",)
    )
    freeze_backbone: bool = setting(False, "", "Keep a pretrained backbone as it is, and train on its stored features.")
    dense: Annotated[tuple[Annotated[int, Field(ge=1, le=2**14)], ...], Listed, Field(max_length=8)] = setting(
        (), "1024,512", "Add dense ReLU layers of these widths after the backbone."
    )
    epochs: int = setting(
        _by_kind(image=30, table=100, text=10),
        "N",
        "Default: 30; tables 100, text 10.",
        gt=0,
        uses={
            "active": Use("Of each round. Default: as many as make 300 steps, and at least 10."),
            "regress": Use("Default: as many as make 3,000 steps."),
        },
    )
    train_limit: int | None = setting(None, "N", "Train on only the first N samples.", gt=0)
    train_batch_size: int = setting(
        _BATCH_SIZE,
        "N",
        "Default: 128; 32 for tables, 16 for text.",
        ge=2,
        uses={"active": Use("Default: 32.", default=32), "regress": Use("Default: 128.", default=128)},
    )
    optimiser: OptimiserName = setting("adam", "adam|sgd|muon", "Default: adam. sgd has a momentum of 0.9.")
    bfloat16: bool | None = setting(None, "", "Train in mixed precision. Default: on CUDA only.")
    learning_rate: PositiveFloat = setting(
        _rate,
        "RATE",
        "Default: 0.001; muon 0.02, pretrained 1e-4, text 3e-5.",
        uses={"regress": Use("Adam's, which falls to 0 along a cosine. Default: 0.02.", default=0.02)},
    )
    cooldown: float = setting(
        0.25, "SHARE", "The last share of training, in which the learning rate falls to 0. Default: 0.25.", ge=0, le=1
    )
    weight_decay: NonNegativeFloat = setting(0.0, "RATE", "Default: 0.")
    augment: Augmentation | None = setting(
        None, "none|shift|shift+flip", "Default: shift for colour, else none.", fits="image"
    )
    train_noise: _Deviation | None = setting(None, "SIGMA", "Add Gaussian noise to the training inputs.")
    imbalance: float | None = setting(
        None, "R", "Thin the training classes, so that the first has R times the samples of the last.", ge=1
    )
    label_noise: float = setting(0.0, "SHARE", "Make this share of the training labels wrong. Default: 0.", ge=0, lt=1)
    noise_kind: NoiseKind = setting("uniform", "uniform|asymmetric", "Wrong labels are any class, or the next.")
    outliers: Text | None = _of_data(
        None, "NAME|PATH", "Data of none of the classes, for prior-net and +acet to train on.", names="data"
    )
    option: Annotated[tuple[Annotated[str, AfterValidator(fields.assignment)], ...], fields.OneOrMore] = setting(
        (), "MODEL.NAME=VALUE...", "An option of a competitor, such as rsnn+trades.eps=0.3.", reset_by=("options",)
    )
    options: dict[str, dict[str, Any]] = setting({}, "", "", uses={"regress": Use(is_apart=True)})


class Threat(Section):
    norm: fields.Norm = setting(
        _by_kind(image="linf", table="linf", text="words"),
        "NAMES",
        "How a perturbation is measured: linf (default), l2, l1, l0 (ε counts pixels), patch (ε is its side) or "
        "spatial; for texts, words (default) or typos. With several, --eps is such as 'linf=0:8/255;l0=0:10'.",
        in_memory=True,
        uses={"regress": Use("How a perturbation is measured: linf (default), l2, l1 or l0.", "NAME")},
    )
    effort: Effort = setting(
        "standard", "quick|standard|thorough", "How long the strongest attacks search.", in_memory=True
    )
    draws: int = setting(
        16, "N", "A random model answers with the mean of N draws. Default: 16.", ge=1, le=1024, in_memory=True
    )
    shard_size: int = setting(
        500, "N", "Results are saved after every N test samples. Default: 500.", gt=0, in_memory=True
    )
    save_adversarial: bool = setting(False, "", "Keep every adversarial example, for 'rsbench verify'.", in_memory=True)


class Search(Section):
    steps: int = setting(
        10,
        "N",
        "The steps of pgd, margin and transfer. Default: 10.",
        ge=1,
        le=100_000,
        in_memory=True,
        uses={"regress": Use("Of each run of the attack. Default: 20.", default=20)},
    )
    queries: int = setting(
        500, "N", "The queries of square, at each ε. Default: 500.", ge=1, le=1_000_000, in_memory=True
    )
    surrogate: Text | None = setting(
        None,
        "MODEL",
        "The model on which the transfer attack makes its examples. Default: a separate cnn.",
        names="code",
        in_memory=True,
    )


class Sweep(Section):
    eps: Grid | None = setting(
        None,
        "GRID",
        "For pixels in [0, 1]: 8/255, a list, A:B:STEP, or A:B for seven uneven steps. Default: 0:0.05; "
        "'rsbench list' has those of the other norms.",
        reset_by=("norm", "bounds"),
        takes_list=True,
        uses={"regress": Use("As a share of each feature's range; 0 attacks nothing. Default: 0:0.05; L2 0:0.5.")},
    )
    attack: Names | None = setting(
        None,
        "NAMES...",
        "fgsm, pgd-published, pgd-own, pgd, margin, square, transfer, noise, adaptive, or for texts greedy "
        "(default: all that apply); "
        "'torchattacks:NAME(option=value)'; art:NAME; or your own function(model, x, y, eps) as FILE.py:function.",
        names="code",
        in_memory=True,
    )
    toward: Text | None = _of_data(
        None,
        "CLASS|next|random",
        "Also run the attacks targeted: only this class is a success. They get rows of their own.",
        in_memory=True,
    )


class ClaimAndTime(Section):
    claimed: _Percent | None = setting(
        None,
        "A",
        "Test a published robust accuracy at the largest ε, as 0.77 or 77.",
        reset_by=("model", "data", "norm", "bounds", "eps"),
        in_memory=True,
    )
    time_limit: fields.Seconds | None = setting(
        None,
        "SECONDS|10m|2h",
        "Stop attacking then, and give the figure so far. A later command goes on from there.",
        in_memory=True,
        is_remembered=False,
    )
    max_queries: int | None = setting(
        None,
        "N",
        "Hand your model at most N samples in all, and then stop as at a time limit.",
        gt=0,
        in_memory=True,
        may_vary=False,
        is_remembered=False,
    )


class Stages(Section):
    skip: Annotated[tuple[Literal["uncertainty", "audit"], ...], Listed] = setting(
        (), "uncertainty,audit...", "Stages to leave out.", is_remembered=False
    )


class Audit(Section):
    audit_eps: Grid | None = _stage_eps(None, "E", "The audit's ε or grid. Default: the run's, else 8/255 in L∞.")
    audit_limit: int | None = setting(
        None, "N", "The test samples of the audit. Default: the first 500.", gt=0, reset_by=("limit",)
    )


class Certification(Section):
    certify_eps: Grid | None = _stage_eps(None, "GRID", "The ε values to certify at. Default: the run's.")
    certify_limit: int | None = setting(
        None, "N", "Certify the first N test samples. Default: the run's limit.", gt=0, reset_by=("limit",)
    )
    timeout: fields.Seconds = setting(
        30, "SECONDS|2m", "For the proofs of one sample, at all ε. Default: 30.", in_memory=True
    )
    smoothing: _Deviation = setting(
        0.0,
        "SIGMA",
        "Certify each model smoothed by Gaussian noise, in L2. Competitors are trained under that noise.",
        reset_by=("norm",),
        in_memory=True,
    )
    smoothing_draws: int = setting(
        10_000, "N", "For each sample's certificate. Default: 10,000.", ge=10, le=10**7, in_memory=True
    )


class Rejection(Section):
    score: Names | None = setting(
        None,
        "NAMES...",
        "Uncertainty scores, such as entropy, knn or all, or your own as FILE.py:function. Default: the model's own, "
        "msp, energy, odin and mahalanobis.",
        names="code",
        in_memory=True,
        uses=dict.fromkeys(("attack", "audit", "certify"), Use(_OWN_SCORE, "NAME")),
    )
    headline_score: Text | None = setting(
        None, "NAME", "The score that the main tables show, where a model has it. Default: entropy.", in_memory=True
    )
    accept: float = setting(
        0.95, "SHARE", "Thresholds accept this much validation data. Default: 0.95.", gt=0, le=1, in_memory=True
    )
    validation: Text | None = _of_data(
        None,
        "NAME|PATH",
        "Labelled images to set thresholds on, unseen in training.",
        names="data",
        fits="image",
        in_memory=True,
    )


class Uncertainty(Rejection):
    ood: Names | None = _of_data(
        None,
        "NAME|PATH...",
        "Out-of-distribution samples, as for --data; no labels needed.",
        names="data",
        in_memory=True,
        uses={"active": Use("For --pseudo-labels: out-of-distribution samples, as for --data.")},
    )
    corruptions: fields.Corruptions = _of_data(
        None,
        f"[DIR|{fields.GENERATED}]",
        "Also measure common corruptions: a folder laid out as CIFAR-10-C, or by itself, generated ones.",
        names="file",
        fits="image",
        in_memory=True,
    )
    coverage: float = setting(
        0.95, "SHARE", "How often a conformal set holds the class. Default: 0.95.", gt=0, lt=1, in_memory=True
    )
    tau: float = setting(
        0.5, "U", "An evidential model rejects above this vacuity. Default: 0.5.", gt=0, lt=1, in_memory=True
    )
    joint_weights: _Weights = setting(
        (1, 1, 1), "A,B,C", "Weights of an evidential model's joint score. Default: 1,1,1.", in_memory=True
    )
    uncertainty_eps: Grid | None = _stage_eps(None, "GRID", "The ε values; 0 attacks nothing. Default: the run's.")
    uncertainty_limit: int | None = setting(
        None,
        "N",
        "Use N test and OoD samples. Default: the run's limit, else 1,000 if they are attacked, else all.",
        gt=0,
        reset_by=("limit",),
    )


class Selection(Section):
    select: int | None = setting(None, "N", "List the N images that are most worth a label.", gt=0)


class ActiveLearning(Section):
    strategy: Names | None = setting(
        None,
        "NAMES...",
        "random, entropy, margin, vacuity, mutual_information or credal_width; SCORE+diverse spreads each batch "
        "out. Default: all that apply.",
        uses={"predict": Use("How --select chooses. Default: --score, else margin, +diverse.", "NAME")},
    )
    budget: int | None = _of_data(None, "N", "The labels in the end. Default: ten a class.", gt=0)
    initial: int = setting(2, "N", "The labels of each class at the start. Default: 2.", gt=0)
    acquire: int | None = setting(None, "N", "The labels added in each round. Default: one a class.", gt=0)
    pool: int = _of_data(10_000, "N", "The most training samples to choose from. Default: 10,000.", gt=0)
    copies: int = setting(1, "N", "Put each sample into the pool N times, with noise. Default: 1.", ge=1, le=100)
    pseudo_labels: bool = setting(False, "", "Also compare filters for pseudo-labels, with --ood mixed into the pool.")


class Execution(Section):
    executor: Literal["local", "slurm"] = setting("local", "local|slurm", "Where the work runs. Default: local.")
    workers: int | None = setting(None, "N", "Local processes. Default: one for each GPU.", ge=1, le=256)
    cpus: int | None = setting(None, "N", "Threads of each worker. Default: an equal share; Slurm 1.", ge=1, le=1024)
    partition: Line | None = setting(None, "NAME", "The Slurm partition.")
    time: fields.Minutes = setting(240, "MINUTES|H:MM:SS", "A Slurm job requeues after this. Default: 4 hours.")
    gpus: Text | None = setting(None, "[TYPE:]1", "A GPU for each Slurm job.", pattern=r"^([\w.-]+:)?1$")
    memory: Text | None = setting(None, "SIZE", "For each Slurm job, such as 16G.", pattern=r"^\d+[KMGT]B?$")
    sbatch: dict[Annotated[str, Field(pattern=r"^[a-z][a-z_-]*$")], bool | Line] = {}


class AllSections(
    Execution, ActiveLearning, Selection, Uncertainty, ClaimAndTime, Stages, Certification, Audit, Sweep, Search,
    Threat, Training, Budgeting, ExternalModel, Models, ImageFiles, Data,
):  # fmt: skip
    """Fields are checked from the last base to the first, so the defaults of training can depend on the data."""

    regress_model: Names | None = None
    regress_splits: int = 5
    regress_options: dict[str, dict[str, Any]] = {}
