"""A Slurm of one node on the loopback interface, which lives in a folder and needs root."""

import contextlib
import os
import shutil
import socket
import subprocess
import time

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun")


def can_run():
    return all(map(shutil.which, PROGRAMS)) and os.geteuid() == 0


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(folder):
    """Gives the path for SLURM_CONF."""
    node, key, config = socket.gethostname().partition(".")[0], folder / "key", folder / "slurm.conf"
    key.write_bytes(os.urandom(128))
    key.chmod(0o600)
    settings = {"ClusterName": "test", "SlurmctldHost": f"{node}(127.0.0.1)", "AuthInfo": f"socket={folder}/auth"}
    settings["AuthInfo"] += ",cred_expire=5"  # for which a requeued job is held
    settings |= {"SlurmctldPort": _free_port(), "SlurmdPort": _free_port(), "KillWait": 1}
    settings |= {"ProctrackType": "proctrack/linuxproc", "TaskPlugin": "task/none", "MpiDefault": "none"}
    settings |= {"SelectType": "select/cons_tres", "SelectTypeParameters": "CR_CPU"}
    settings |= {"SlurmdParameters": "config_overrides", "SchedulerParameters": "batch_sched_delay=0,sched_interval=1"}
    settings |= {
        name: folder / name for name in ("StateSaveLocation", "SlurmdSpoolDir", "SlurmctldPidFile", "SlurmdPidFile")
    }
    settings |= {"NodeName": f"{node} NodeAddr=127.0.0.1 CPUs=2", "PartitionName": "tests Nodes=ALL"}
    config.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("pid", "log", "seed")]
    commands = [["munged", "--foreground", "--force", f"--socket={folder}/auth", f"--key-file={key}", *files]]
    commands += [["slurmctld", "-D"], ["slurmd", "-D"]]
    environment, daemons = os.environ | {"SLURM_CONF": str(config)}, []
    try:
        with (folder / "daemons.log").open("w") as log:
            for command in commands:
                daemons.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
                time.sleep(1)
        subprocess.run(["srun", "--partition=tests", "true"], env=environment, check=True, timeout=90)
        yield config
    finally:
        for daemon in reversed(daemons):
            daemon.kill()
            daemon.wait()
