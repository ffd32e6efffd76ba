import importlib
import os
from functools import partial
from pathlib import Path

import pytest

# Set before any test imports the hub's client, which reads it once.
os.environ["HF_HUB_OFFLINE"] = "1"
# The tests run two at a time, on tensors too small to share out.
os.environ["OMP_NUM_THREADS"] = "1"
pytest_plugins = ["pytester"]


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run `robeval ...` in an empty folder; gives the exit status, stdout and stderr."""
    from robeval.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def unbroken_folder(tmp_path_factory):
    import long_run

    folder = tmp_path_factory.mktemp("unbroken")
    long_run.write_inputs(folder)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.chdir(folder)
        long_run.run(folder, "--out", "out")
    return folder / "out"


@pytest.fixture
def unbroken(unbroken_folder, tmp_path, monkeypatch):
    """The outcome of `long_run.COMMAND`, whose inputs are put in an empty working folder."""
    import long_run

    monkeypatch.chdir(tmp_path)
    paths = [str(Path(__file__).parent), str(Path(__file__).parents[1])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
    long_run.write_inputs(tmp_path)
    return long_run.outcome(unbroken_folder)


@pytest.fixture
def plugin_options(request):
    """What loads robeval's plugin, if its entry point is not installed."""
    installed = request.config.pluginmanager.has_plugin("robeval")
    return () if installed else ("-p", "robeval.integrations.pytest_plugin")


@pytest.fixture
def run_pytest(pytester, plugin_options, monkeypatch):
    """In this process. pytester would unload what a run imports, and torch cannot load twice."""
    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot.restore", lambda _: None)
    return partial(pytester.runpytest_inprocess, *plugin_options, "-p", "no:cacheprovider")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """ART's first import writes its configuration file, which another worker may find half done."""
    importlib.import_module("art")
