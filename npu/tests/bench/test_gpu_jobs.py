"""How gpu_run runs its jobs, with real processes."""

import functools
import os
import time

import psutil

from benchmarks.gpu import jobs
from benchmarks.gpu.jobs import Job
from benchmarks.gpu.report import LARGE, Report


def lasts(path, link):
    path.with_suffix(".new").write_text(str(os.getpid()))
    path.with_suffix(".new").rename(path)
    while not path.with_suffix(".seen").exists():
        time.sleep(0.01)


def looks(path, link):
    while not path.exists():
        time.sleep(0.01)
    other = psutil.Process(int(path.read_text()))
    with link.alone():
        while other.status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)
        path.with_suffix(".seen").touch()
        os._exit(3)


def raises(link):
    raise ValueError("no luck")


def faults(link):
    link.follow_with(raises)


def hangs(link):
    time.sleep(600)


def test_a_job_measures_alone_and_the_others_outlive_its_failure(tmp_path):
    bound = {each.__name__: functools.partial(each, tmp_path / "pid") for each in (lasts, looks)}
    planned = [*(Job(name, work) for name, work in bound.items()), Job("late", faults, after=["looks"])]
    records = list(jobs.run(planned, 120, tmp_path / "log"))
    states = [(each["job"], each["state"]) for each in records if each["kind"] == "state"]
    assert dict(states) == {"lasts": "done", "looks": "crashed with exit code 3", "late": "failed"}
    assert states.index(("late", "running")) > states.index(("looks", "crashed with exit code 3"))
    assert ["no luck" in each["text"] for each in records if each["kind"] == "error"] == [True]


def test_the_run_ends_its_jobs_when_time_is_up(tmp_path):
    report = Report()
    for record in jobs.run([Job("first", hangs), Job("second", hangs, after=["first"])], 0.5, tmp_path / "log"):
        report.add(record)
    assert report.summary().count("out of time") == 2
    assert not report.is_clean
    assert not [each for each in psutil.Process().children() if "spawn_main" in " ".join(each.cmdline())]


def test_the_report_holds_each_rate_to_its_aim():
    report, own = Report(), {"kind": "rate", "model": LARGE, "engine": "Treadle", "bytes": 15e9}
    report.add({"kind": "card", "name": "A card", "versions": "", "bandwidth": 3e12})
    for quant, work, rate in [("none", "decode 1", 160), ("int4", "decode 1", 320), ("none", "decode 64", 9000)]:
        report.add(own | {"quant": quant, "work": work, "rate": rate})
    report.add(own | {"engine": "transformers", "quant": "none", "work": "decode 64", "rate": 5000})
    for ending in ("0.75 | 0.80 | yes", "2.20 | 2.00 | no", "1.50 | 1.80 | yes"):
        assert ending in report.summary()
