"""The ``rsbench`` command. Exit status: 0 done, 2 bad input, 3 a failed gate or strict audit, 1 anything else."""

import logging
import sys
from typing import Any

import click

import rsbench
from rsbench.cli.options import CommandWithSettings
from rsbench.core.errors import InputError, JobsFailed
from rsbench.pipeline.registry import RUN, STAGES, stage_type

_OWN_FLAGS = (  # and the commands that have them, if not all
    (click.Option(["--dry-run"], is_flag=True, help="Only list the work to do, with its time, memory and disk."), ()),
    (
        click.Option(
            ["--strict"],
            is_flag=True,
            help="Exit with 3 unless every verdict is no-evidence. It is no gate of robustness: see --fail-under.",
        ),
        ("audit",),
    ),
    (
        click.Option(
            ["--fail-under"],
            metavar="A",
            type=click.FloatRange(0, 100),
            help="Exit with 3 if a model's worst case at the largest ε is lower, as 0.4 or 40.",
        ),
        (RUN, "attack", "audit"),
    ),
    (click.Option(["--verbose"], is_flag=True, help="Print each step, every table and every note."), (RUN,)),
    (
        click.Option(["--json"], is_flag=True, help="Print the results as JSON."),
        (RUN, "attack", "audit", "uncertainty", "certify", "regress", "active"),
    ),
)


class _BadInput(click.ClickException):
    exit_code = 2


class _Words(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def _is_no_step(record: logging.LogRecord) -> bool:
    """Warnings, progress bars, and how the inputs were read."""
    is_step = record.name.startswith(("rsbench.runners", "rsbench.stages", "rsbench.training"))
    return record.levelno >= logging.WARNING or not (is_step or record.funcName == "check_accuracy")


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        from tqdm.contrib.logging import logging_redirect_tqdm

        log, handler = logging.getLogger("rsbench"), logging.StreamHandler()
        handler.setFormatter(_Words())
        before = log.level, log.propagate
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False  # a user's model file may have configured the root logger
        try:
            with logging_redirect_tqdm([log] if sys.stderr.isatty() else []):
                return super().invoke(ctx)
        except InputError as error:
            raise _BadInput(error.with_flags or str(error)) from error
        except JobsFailed as error:
            raise click.ClickException(str(error)) from error
        except BrokenPipeError:
            raise
        except OSError as error:
            raise click.ClickException(f"{error}. Finished work is kept: mend that and run again.") from error
        finally:
            log.removeHandler(handler)
            log.setLevel(before[0])
            log.propagate = before[1]

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(rsbench.__version__)
def main() -> None:
    """Measure how robust a classifier, and its uncertainty, are to adversarial examples.

    Each command first runs the stages that it needs, and resumes if it was stopped. With no options
    they work offline, on scikit-learn's handwritten digits.
    """


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value != ()}


def _stage_command(name: str, summary: str) -> click.Command:
    def perform(
        dry_run: bool,
        strict: bool = False,
        fail_under: float | None = None,
        json: bool = False,
        verbose: bool = False,
        **flags: Any,
    ) -> None:
        from rsbench import api
        from rsbench.cli.gate import exit_status
        from rsbench.report.elements import ElementResults
        from rsbench.report.summary import as_json, run_printout

        if dry_run:
            return click.echo(api.estimate(name, **_given(flags)))
        if name == RUN and not verbose:
            logging.getLogger("rsbench").handlers[-1].addFilter(_is_no_step)
        request = api.open_request(name, **_given(flags))
        if request.is_study and fail_under is not None:
            raise InputError("--fail-under judges one run, not a grid of settings.")
        result, where = api.perform(name, request), f"Tables and figures are in {request.folder.path}"
        if json:
            click.echo(as_json(result))
        elif isinstance(result, ElementResults):
            report = f"The report is {request.folder.path / 'report.html'}, and the CSV files are beside it."
            click.echo(f"{result.briefly()}\n\n{report}" if name == RUN and not verbose else f"{result}\n\n{where}")
        elif request.is_study:
            click.echo(f"{result}\n\n{where}, and each run's own under cells/")
        else:
            click.echo(
                run_printout(result, request.folder.path, verbose)
                if name == RUN
                else stage_type(name).describe(result, request.folder)
            )
        if status := exit_status(result, strict, fail_under and (fail_under / 100 if fail_under > 1 else fail_under)):
            sys.exit(status)

    own = [flag for flag, commands in _OWN_FLAGS if not commands or name in commands]
    return CommandWithSettings(name, callback=perform, params=own, help=summary)


main.add_command(_stage_command(RUN, "Run every stage, then write the report."))
for _name, _stage in STAGES.items():
    main.add_command(_stage_command(_name, _stage.summary))


@main.command(cls=CommandWithSettings)
@click.argument("files", nargs=-1, required=True)
def predict(files: tuple[str, ...], **flags: Any) -> None:
    """Classify images, texts, or the rows of a file, and accept or reject each answer.

    The first --score decides (default: entropy). Random-set models also give the sets with the most mass.
    With --select, the run's first model lists the images to label next, one a line.
    """
    from rsbench.report.answers import in_words

    table = rsbench.predict(files, **_given(flags))
    if "referred" in table:
        return click.echo(table.to_string(index=False))
    click.echo("\n".join(table["file"]) if "strategy" in table else in_words(table))


@main.command()
@click.option("--out", metavar="DIR", default="runs/digits", help="The run folder. Default: runs/digits.")
@click.option(
    "--model", metavar="FILE.py:factory", multiple=True, help="Where your model's code is now, if it has moved."
)
@click.option("--weights", metavar="FILE", help="Where its weights are now.")
@click.option("--competitor", metavar="FILE.py", help="Where your competitor's file is now.")
@click.option(
    "--score", metavar="FILE.py:function", multiple=True, help="Where your uncertainty scores are now, in their order."
)
@click.option("--valid", metavar="FILE.py:function", help="Where your rule for possible rows is now.")
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda", "mps"]), default="auto")
@click.option("--batch-size", metavar="N", type=click.IntRange(1), default=256, help="Default: 256.")
def verify(**flags: Any) -> None:
    """Check a run's tables against its adversarial examples.

    The run must have been made with --save-adversarial. Exits with 1 if a claim is false or has no
    example, or if the weights have changed. It proves no robustness: 'rsbench certify' does that.
    """
    verification = rsbench.verify(**flags)
    click.echo(verification)
    sys.exit(0 if verification.ok else 1)


@main.command()
@click.argument("folders", nargs=-1)
@click.option("--out", metavar="DIR", help="Where it goes; without FOLDERS, also the run. Default: the run folder.")
@click.option(
    "--images/--no-images", default=True, help="Show the adversarial examples, or leave them out. Default: show."
)
@click.option("--baseline", metavar="MODEL", help="Test only this model against each other one, not all pairs.")
@click.option("--name", metavar="MODEL=NAME", multiple=True, help="What the report calls a model. Repeatable.")
@click.option(
    "--fail-if-worse", is_flag=True, help="Of two folders, OLD and NEW: exit with 3 if a model of NEW is surely worse."
)
def report(folders: tuple[str, ...], out: str | None, name: tuple[str, ...], fail_if_worse: bool, **flags: Any) -> None:
    """Write a report of runs in HTML, LaTeX and Markdown. The runs may differ in their norm."""
    from rsbench.cli.gate import status_between

    status = status_between(folders) if fail_if_worse else 0
    if out or not fail_if_worse:
        page = rsbench.write_report(*folders, out=out, names=dict(pair.partition("=")[::2] for pair in name), **flags)
        click.echo(f"The report is {page}. Its LaTeX, Markdown and figures are in {page.with_suffix('')}.")
    sys.exit(status)


@main.command()
@click.argument("folder", required=False)
@click.option("--out", metavar="DIR", default="runs/digits", help="The run folder, as FOLDER. Default: runs/digits.")
@click.option("--to", metavar="DIR", help="Where the files go. Default: adversarial/ in the run folder.")
@click.option("--model", metavar="NAME", help="Only this model's.")
def export(folder: str | None, out: str, to: str | None, model: str | None) -> None:
    """Write each model's adversarial examples as an .npz or .csv file.

    The run must have been made with --save-adversarial. A sample that was not broken is left as it is.
    """
    click.echo("\n".join(map(str, rsbench.export(folder or out, to, model))))


@main.command("list")
@click.option("--competitor", metavar="FILE.py", multiple=True, help="Also list the competitors of this file.")
def list_(competitor: tuple[str, ...]) -> None:
    """Show the models, attacks, norms and data sources."""
    from rsbench.cli.listing import listing

    click.echo(listing(competitor))
