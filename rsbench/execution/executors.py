"""Where units of work run: in local processes, one for each GPU, or as Slurm job arrays."""

import getpass
import logging
import multiprocessing
import os
import re
import subprocess
import sys
import time
import traceback
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from queue import Queue
from typing import Any, NamedTuple

import torch

from rsbench.config.settings import Settings
from rsbench.core.digest import digest
from rsbench.core.errors import InputError, import_extra, summary
from rsbench.storage.store import UNGUARDED, WORKER

log = logging.getLogger(__name__)
_LONGEST_WAIT = 30  # seconds, between two looks at the queue
_LARGEST_ARRAY = 1000  # Slurm's default limit
_REQUEUES = 100
_USERS_VARIABLES = ("SBATCH_", "SLURM_CONF", "SLURM_CLUSTERS")


class JobResult(NamedTuple):
    value: Any = None
    error: str = ""
    """Empty on success."""
    log: Path | None = None
    is_bad_input: bool = False


@dataclass(frozen=True)
class Job:
    work: Callable[[], Any]
    threads: int

    def __call__(self) -> JobResult:
        logging.basicConfig(stream=sys.stdout, format="%(asctime)s %(message)s", force=True)
        logging.getLogger("rsbench").setLevel(logging.INFO)
        torch.set_num_threads(self.threads)
        try:
            return JobResult(self.work())
        except Exception as error:
            traceback.print_exc()
            is_bad_input = isinstance(error, InputError)
            return JobResult(None, str(error) if is_bad_input else summary(error), None, is_bad_input)

    def checkpoint(self) -> Any:
        """submitit calls this on pre-emption or near the time limit. The store holds the state to resume from."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def workers_of(settings: Settings) -> int:
    return settings.workers or (torch.cuda.device_count() if settings.device in ("auto", "cuda") else 0) or 1


def _in_process(job: Job, gpu: int, file: Path, answer: Connection) -> None:
    sys.stdout = sys.stderr = file.open("w", buffering=1, encoding="utf-8")
    if torch.cuda.is_available():
        torch.cuda.set_device(gpu % torch.cuda.device_count())
    answer.send(job())


class Local:
    """Each unit has a new process, so that one that dies takes no other with it."""

    def __init__(self, settings: Settings, out: Path) -> None:
        self.workers, self.folder = workers_of(settings), out / "logs"
        self.threads = settings.cpus or max(1, torch.get_num_threads() // self.workers)

    def run(self, works: Sequence[Callable[[], Any]]) -> list[JobResult]:
        self.folder.mkdir(parents=True, exist_ok=True)
        context, free = multiprocessing.get_context("spawn"), Queue[int]()
        for gpu in range(self.workers):
            free.put(gpu)

        def one(work: Callable[[], Any]) -> JobResult:
            gpu, file = free.get(), self.folder / f"{uuid.uuid4().hex[:8]}.log"
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(
                name=WORKER, target=_in_process, args=(Job(work, self.threads), gpu, file, theirs)
            )
            process.start()
            theirs.close()
            try:
                return ours.recv()._replace(log=file)
            except EOFError:
                process.join()
                if process.exitcode == UNGUARDED:
                    raise InputError(
                        "Each worker process runs your script again from its top. Put its calls of rsbench under "
                        "'if __name__ == \"__main__\":', or give workers=1."
                    ) from None
                return JobResult(error="its process died", log=file)
            finally:
                process.join()
                free.put(gpu)

        with ThreadPoolExecutor(self.workers) as pool:
            return list(pool.map(one, works))


class Slurm:
    def __init__(self, settings: Settings, out: Path) -> None:
        submitit = import_extra("submitit", "slurm")
        folder = out.absolute() / "logs"
        if not re.fullmatch(r"[\w/.,=+-]+", str(folder)):  # Slurm and submitit would read a % in it as a pattern
            folder = Path.home() / ".cache" / "rsbench" / digest(str(folder))
        self.threads = settings.cpus or 1
        clusters = settings.sbatch.get("clusters") or os.getenv("SBATCH_CLUSTERS")  # which only sbatch would read
        self.clusters = [f"--clusters={clusters}"] if clusters else []
        gres = settings.gpus and f"gpu:{settings.gpus}"
        given = {"partition": settings.partition, "gres": gres, "mem": settings.memory}
        try:
            self.executor = submitit.SlurmExecutor(folder, max_num_timeout=_REQUEUES)
        except RuntimeError as error:
            raise InputError("--executor slurm finds no Slurm here: srun is not on the PATH.") from error
        self.executor.update_parameters(
            job_name="rsbench",
            time=settings.time,
            cpus_per_task=self.threads,
            signal_delay_s=min(90, 15 * settings.time),
            stderr_to_stdout=True,
            additional_parameters={name: value for name, value in settings.sbatch.items() if value is not False},
            srun_args=[f"--cpus-per-task={self.threads}"],  # which some versions of srun do not inherit
            wckey=None,
            **{name: value for name, value in given.items() if value},
        )

    def run(self, works: Sequence[Callable[[], Any]]) -> list[JobResult]:
        from submitit.core.utils import FailedJobError
        from submitit.helpers import clean_env

        jobs: list[Any] = []
        chosen = {name: value for name, value in os.environ.items() if name.startswith(_USERS_VARIABLES)}
        try:
            for start in range(0, len(works), _LARGEST_ARRAY):
                with clean_env():  # a job that submits must not hand on its own allocation
                    os.environ.update(chosen)
                    jobs += self.executor.submit_array(
                        [Job(work, self.threads) for work in works[start : start + _LARGEST_ARRAY]]
                    )
            log.info("Submitted to Slurm as %s; the logs are in %s.", ", ".join(_arrays(jobs)), self.executor.folder)
            _wait_for(jobs, self.clusters)
        except BaseException as error:
            if jobs:
                subprocess.run(["scancel", *self.clusters, *_arrays(jobs)], check=False)
            if isinstance(error, FailedJobError):
                raise InputError(f"Slurm refused the jobs ({summary(error)}).") from error
            raise
        return [_result(job)._replace(log=job.paths.stdout) for job in jobs]


def _arrays(jobs: Sequence[Any]) -> list[str]:
    return [*dict.fromkeys(job.job_id.partition("_")[0] for job in jobs)]


def _wait_for(jobs: Sequence[Any], clusters: Sequence[str]) -> None:
    """By the queue. submitit asks sacct, and so waits for ever for a cancelled job where Slurm keeps no accounts."""
    command = ["squeue", "--all", "--noheader", "--format=%F", f"--user={getpass.getuser()}", *clusters]
    started, unfiltered = time.monotonic(), {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
    while not all(job.paths.result_pickle.exists() for job in jobs):
        time.sleep(min(_LONGEST_WAIT, 1 + (time.monotonic() - started) / 20))
        queue = subprocess.run(command, capture_output=True, text=True, check=False, env=unfiltered)
        if not queue.returncode and not set(queue.stdout.split()) & set(_arrays(jobs)):
            return


def _result(job: Any) -> JobResult:
    from submitit.core.utils import pickle_load

    # Listing the folder makes a network file system show the files of other machines.
    if job.paths.result_pickle not in job.paths.folder.iterdir():
        return JobResult(error=f"job {job.job_id} was cancelled or killed")
    status, result = pickle_load(job.paths.result_pickle)
    return result if status == "success" else JobResult(error=result.strip().splitlines()[-1])
