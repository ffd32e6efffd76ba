"""A static site that ranks runs, and RobustBench's entries, beside those that they compare with."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from robeval.errors import InputError
from robeval.evaluation.report import Report, calls_an_image, seconds_an_image
from robeval.evaluation.statistics import Accuracy
from robeval.evaluation.verdict import Scores, combined
from robeval.files import user_path
from robeval.reports import html, wording
from robeval.reports.robustbench import is_model_info, read_model_info
from robeval.runs.catalog import flattened
from robeval.runs.examples import examples
from robeval.runs.manifest import differences
from robeval.runs.opening import open_results
from robeval.runs.results import Results
from robeval.runs.store import Store
from robeval.runs.summary import summarise

_OUR_VERDICT = "The expected accuracy of one draw, on noise that no attack saw."
_THEIR_VERDICT = "As listed by RobustBench: the lowest known accuracy of a deterministic model."
_MARK = "Made by robeval"


class Board(NamedTuple):
    data: str
    threat: str
    verdict: str


@dataclass
class Entry:
    defense: str
    detail: str
    clean: float
    robust: float
    attack: str
    links: list[str]
    flags: list[str]
    interval: tuple[float, float] | None = None
    seconds: float = 0
    calls: float = 0
    ranked: bool = True
    rank: int | None = None


class _Run(NamedTuple):
    results: Results
    report: Report
    page: str | None


def write_leaderboard(sources: Sequence[Path], site: Path, title: str, pages: bool) -> int:
    """Gives the number of entries."""
    index = (store := Store(site)).folder / "index.html"
    if index.exists() and _MARK not in index.read_text(encoding="utf-8", errors="replace"):
        raise InputError(f"'{index}' exists and is not a leaderboard. Choose another --out.")
    if not pages and (old := store.folder / "runs").exists():
        raise InputError(f"'{old}' may hold pages with images. Move it, or choose another --out.")
    paths = dict.fromkeys(
        path.resolve() for source in map(user_path, sources) for path in _found(source)
    )
    boards: dict[Any, tuple[Board, list[Entry]]] = {}
    runs = [_opened(path, pages) for path in paths if path.is_dir()]
    for key, board, entry in [*_run_entries(runs), *(_listed(p) for p in paths if p.is_file())]:
        boards.setdefault(key, (board, []))[1].append(entry)
    for run in runs:
        if run.page:
            store.write_text(run.page, html.page(run.report, examples(run.results)))
    ranked = [(board, _ranked(entries)) for board, entries in boards.values()]
    template = html.templates().get_template("leaderboard.html")
    store.write_text(index.name, template.render(title=title, boards=ranked))
    return sum(len(entries) for _, entries in ranked)


def _found(source: Path) -> list[Path]:
    """A run or a JSON file, or all those below a folder."""
    if source.is_file() or Store(source).is_run():
        return [source]
    runs = [file.parent for file in sorted(source.rglob("run.json"))]
    found = [folder for folder in runs if Store(folder).manifest().kind == "run"]
    # RobustBench's entries for common corruptions have no Lp threat model.
    files = (
        file for file in source.rglob("*.json") if not file.parent.name.startswith("corruptions")
    )
    found += sorted(
        file for file in files if not Store(file.parent).is_run() and is_model_info(file)
    )
    if not found:
        raise InputError(f"'{source}' holds no run and no RobustBench JSON file. Check the path.")
    return found


def _opened(folder: Path, paged: bool) -> _Run:
    report = summarise(results := open_results(folder))
    if not report.finished:
        raise InputError(f"'{folder}' is unfinished. Repeat its command, or leave it out.")
    digest = hashlib.sha256(json.dumps(report.spec).encode()).hexdigest()[:12]
    return _Run(results, report, f"runs/{digest}.html" if paged else None)


def _same_models(*runs: _Run) -> bool:
    """Hashes miss a module's plain attributes, which show in its outputs."""
    first, second = (run.results.manifest for run in runs)
    one, other = (
        {"defense": m.spec["defense"] | {"name": None}, "classifier": m.spec["classifier"]}
        for m in (first, second)
    )
    known = first.response and second.response
    return bool(known) and first.responds_like(second) and not any(differences(one, other))


def _run_entries(runs: list[_Run]) -> Iterator[tuple[Any, Board, Entry]]:
    boards: dict[Any, list[list[_Run]]] = defaultdict(list)
    for run in runs:
        key = frozenset(run.results.image_digests().items()), *run.report.spec["threat"].values()
        same = (g for g in boards[key] if _same_models(g[0], run))
        if (group := next(same, None)) is None:
            boards[key].append(group := [])
        group.append(run)
    for key, groups in boards.items():
        spec = groups[0][0].report.spec
        data = f"{wording.short(spec['data']['source'])}, {spec['n']} images ({spec['subset']})"
        board = Board(data, wording.threat_title(spec["threat"]), _OUR_VERDICT)
        yield from ((key, board, _merged(group, groups)) for group in groups)


def _merged(runs: list[_Run], rivals: list[list[_Run]]) -> Entry:
    """Each image's candidate is chosen on selection draws alone, across all the runs."""
    first, draws = runs[0], min(run.report.clean.draws for run in runs)
    candidates = []
    for run in runs:
        errors, margins, predictions = run.results.combined()
        order = run.results.order()
        shares = errors / run.report.spec["selection_draws"]
        candidates.append(Scores(shares[order], margins[order], predictions[order, :draws]))
    robust = Accuracy.of(
        combined(candidates).predictions, first.results.labels[first.results.order()]
    )
    attacks = [attack for run in runs for attack in run.report.attacks]
    adaptive = any(attack.knowledge == "white-box" for attack in attacks)
    failed = {c.name for run in runs for c in run.report.diagnostics if c.passed is False}
    return Entry(
        defense=first.report.spec["defense"]["name"],
        detail=", ".join(
            [
                wording.short(first.report.spec["classifier"]["source"]),
                *_distinctions(first, rivals),
            ]
        ),
        clean=first.report.clean.accuracy,
        robust=robust.accuracy,
        attack=min(attacks, key=lambda attack: attack.robust.accuracy).name,
        links=[run.page for run in runs if run.page],
        flags=sorted(failed - {"adaptive-attack"} if adaptive else failed),
        interval=robust.interval,
        seconds=seconds_an_image(attacks, robust.n),
        calls=calls_an_image(attacks, robust.n),
        ranked=adaptive,
    )


def _distinctions(run: _Run, rivals: list[list[_Run]]) -> list[str]:
    """The settings that tell it from other entries of the same name."""
    own, others = run.report.spec["defense"], (group[0].report.spec["defense"] for group in rivals)
    found = {
        key.removeprefix("stages."): value
        for other in others
        if other["name"] == own["name"]
        for key, value, _ in differences(own, other)
        if value is not None and not key.endswith("forward_steps")
    }
    settings = flattened({stage["name"]: stage for stage in own["stages"]})
    return [_setting(key, found[key], settings) for key in sorted(found)]


def _setting(key: str, value: Any, settings: dict[str, Any]) -> str:
    """Networks differ by their hashes, and people know them by their sources."""
    owner = key.rpartition(".")[0]
    if key.endswith("_sha256") and (source := settings.get(f"{owner}.source")):
        return f"{owner}={wording.short(source)} ({value:.6})"
    return f"{key}={value!s:.24}"


def _listed(file: Path) -> tuple[Any, Board, Entry]:
    info, threat = read_model_info(file)
    lowest = info.autoattack_acc if info.external is None else info.external
    board = Board(info.dataset, wording.threat_title(threat), _THEIR_VERDICT)
    if info.from_robeval():
        board = board._replace(verdict=info.footnote or "")
    entry = Entry(
        defense=info.name,
        detail=", ".join(filter(None, [info.architecture, info.authors, info.venue])),
        clean=info.clean_acc / 100,
        robust=min(lowest, info.autoattack_acc) / 100,
        attack="external" if lowest < info.autoattack_acc or info.from_robeval() else "AutoAttack",
        links=[link for link in [info.link or ""] if link.startswith(("https://", "http://"))],
        flags=["unreliable"] * bool(info.unreliable),
    )
    return board, board, entry


def _ranked(entries: list[Entry]) -> list[Entry]:
    """An entry that met no adaptive attack comes last, and has no rank."""
    for entry in entries:
        if entry.ranked:
            entry.rank = 1 + sum(other.ranked and other.robust > entry.robust for other in entries)
    return sorted(entries, key=lambda entry: (not entry.ranked, -entry.robust))
