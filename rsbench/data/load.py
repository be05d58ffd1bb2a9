"""From the value of ``--data`` to a `Dataset`."""

from dataclasses import replace
from pathlib import Path

from rsbench.core.errors import InputError, OtherTask, unknown
from rsbench.data.bounds import with_domain
from rsbench.data.dataset import Dataset, View
from rsbench.data.element_files import load_arrays, load_labelled_table, load_paired, paired_folders
from rsbench.data.elements import MULTILABEL, SEGMENTATION
from rsbench.data.folders import load_folder
from rsbench.data.lists import with_classes, with_samples
from rsbench.data.named import DOWNLOADS, load_digits, load_download
from rsbench.data.npz import load_npz
from rsbench.data.protocols import without_classes
from rsbench.data.table_files import is_table_file, read_table_file, table_name
from rsbench.data.tables import load_table
from rsbench.data.text import load_text

NAMES = ("digits", *DOWNLOADS)


def data_name(source: str) -> str:
    """What tables and the default run folder call the data."""
    path = Path(source)
    if is_table_file(path):
        return table_name(path)
    return path.stem if path.suffix.lower() == ".npz" else path.name


def load_dataset(
    source: str, root: Path = Path("data"), for_training: bool = True, view: View | None = None
) -> Dataset:
    """``source`` is a name or a path; a name wins over a folder of that name, which is then ``./name``."""
    view = view or View()
    if view.columns and not is_table_file(Path(source)):
        raise InputError(f"--target names a column of a .csv, .xlsx or .parquet file, and {Path(source).name} is none.")
    dataset = replace(_as_saved(source, root, for_training, view), pixels=view.pixels)
    if (view.split or view.test_share) and not dataset.was_unsplit:
        raise InputError(
            f"--split, --splits and --test-share divide data that has no splits, and {dataset.name} has a test "
            "split of its own. --seeds repeats a run on that."
        )
    if not dataset.decoder and (view.interpolation or (view.framing and not view.framing.channels)):
        raise InputError(
            f"--resize, --crop and --interpolation act on image files, and {dataset.name} is an array. "
            "--input-size resizes inside a model."
        )
    if view.bounds and dataset.kind != "array":
        raise InputError(f"--bounds serves the numbers of an .npz or .csv file. {dataset.name} has a range of its own.")
    if view.unknown:
        dataset = without_classes(dataset, view.unknown)
    if view.classes:
        dataset = with_classes(dataset, Path(view.classes))
    dataset = with_samples(dataset, Path(view.samples)) if view.samples else dataset
    return with_domain(dataset, view.bounds, view.fixed, view.rules, view.lexicon)


def _as_saved(source: str, root: Path, for_training: bool, view: View) -> Dataset:
    has_elements = view.task in (SEGMENTATION, MULTILABEL)
    if has_elements and source in NAMES:
        raise InputError(f"{source} has one class a sample. Leave out --task, or give other --data.")
    if source == "digits":
        return load_digits(view)
    if source in DOWNLOADS:
        return load_download(source, root, for_training)
    path = Path(source)
    if path.is_dir():
        if has_elements:
            return load_paired(path, for_training, view)
        if not view.task and paired_folders(path):
            raise OtherTask(f"{path} holds images and masks. Give --task segmentation.", SEGMENTATION)
        return load_folder(path, for_training, view)
    if not path.exists():
        raise unknown("data", source, NAMES, "give the path of an existing .npz or .csv file, or folder")
    if is_table_file(path):
        if not view.columns:
            listed = ", ".join(read_table_file(path).cells.columns[:30])
            raise InputError(f"Name the column of {path.name} that holds the classes with --target. It has {listed}.")
        file = read_table_file(path, view.columns.decimal, 1 + len(view.columns.ignore))
        if has_elements:
            return load_labelled_table(file, view, for_training)
        if "," in view.columns.target and view.columns.target not in file.cells:
            raise OtherTask("--target names several columns. Give --task multilabel, or one column.", MULTILABEL)
        return (
            load_text(file, view.columns, view, for_training)
            if view.columns.text
            else load_table(file, view.columns, view, for_training)
        )
    if path.suffix.lower() != ".npz":
        raise InputError(
            f"Cannot use {path} as data. Give an .npz, .csv, .xlsx or .parquet file, or a folder of class folders."
        )
    return load_arrays(path, for_training, view) if has_elements else load_npz(path, bool(view.bounds))
