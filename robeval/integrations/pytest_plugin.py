"""The pytest plugin. pytest loads it for every project, so torch is imported only on use."""

import re
from collections.abc import Callable
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from robeval.integrations.pytest_checks import Robustness

PREFIX = "robeval."


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("robeval")
    group.addoption(
        "--robeval-update",
        action="store_true",
        help="Rewrite the baselines that tests compare with.",
    )
    group.addoption(
        "--robeval-out",
        metavar="DIR",
        help="Keep run folders here, not among pytest's temporary ones.",
    )


@pytest.fixture
def robustness(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Callable[..., "Robustness"]:
    """Takes the arguments of `robeval.evaluate`, and gives an object with checks on the result."""
    from robeval.integrations.pytest_checks import Robustness

    def new_folder() -> Path:
        root = Path(request.config.getoption("robeval_out") or tmp_path_factory.getbasetemp())
        root.mkdir(parents=True, exist_ok=True)
        return Path(mkdtemp(prefix=re.sub(r"\W+", "-", request.node.name)[:60] + "-", dir=root))

    def record(name: str, value: object) -> None:
        request.node.user_properties.append((PREFIX + name, value))

    def start(*arguments: Any, **options: Any) -> Robustness:
        update = request.config.getoption("robeval_update")
        return Robustness(arguments, options, new_folder, record, request.path.parent, update)

    return start


@pytest.fixture
def check_stage() -> Callable[..., None]:
    """`check_stage(purifier, images)` fails unless the purifier keeps the stage contract."""
    from robeval.gradients.contract import check_stage

    return check_stage


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = (report for group in terminalreporter.stats.values() for report in group)
    lines = [
        f"{report.nodeid}: {value}"
        for report in reports
        if getattr(report, "when", None) == "call"
        for name, value in getattr(report, "user_properties", [])
        if name == f"{PREFIX}summary"
    ]
    if lines:
        terminalreporter.section("robeval")
        terminalreporter.write_line("\n".join(lines))
