"""On the one-node Slurm that .ci/slurm starts. No other cluster is ever sent a job."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import long_run
import pytest
from test_resuming import wait_for

needs_slurm = pytest.mark.skipif(
    not os.environ.get("ROBEVAL_TEST_SLURM"), reason="No test Slurm is running: see .ci/slurm."
)


@needs_slurm
def test_an_array_agrees_with_one_worker_though_a_task_is_requeued_inside_a_unit(unbroken):
    Path("hold").touch()
    options = ("--out", "out", "--workers", 2, "--slurm", "time=10", "--save-every", 0)
    command = [sys.executable, "-m", "robeval", *map(str, (*long_run.COMMAND, *options))]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as submitter:
        try:
            job = submitter.stderr.readline().split()[3].rstrip(".")
            wait_for(Path("holding").exists)
            assert list(Path("out").rglob("*.journal"))
            assert not list(Path("out").glob("units/attack-1/*.safetensors"))
            subprocess.run(["scontrol", "requeue", job], check=True)
            Path("hold").unlink()

            def released():
                # Slurm would hold a requeued job for two minutes.
                subprocess.run(
                    ["scontrol", "update", f"job={job}", "starttime=now"], capture_output=True
                )
                with suppress(subprocess.TimeoutExpired):
                    submitter.wait(1)
                return submitter.poll() is not None

            wait_for(released, 240)
        finally:
            submitter.kill()
    assert submitter.returncode == 0
    assert long_run.outcome("out") == unbroken
    assert "REQUEUE" in "".join(log.read_text() for log in Path("out/slurm").glob("*.err"))


def test_a_mistyped_setting_is_refused_before_anything_is_submitted(unbroken, cli):
    status, _, err = cli(*long_run.COMMAND, "--slurm", "partiton=gpu")
    assert (status, "Did you mean 'partition'" in err) == (2, True)
