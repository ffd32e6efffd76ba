"""Building defenses and attacks from catalog entries, with overrides."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from robeval.attacks.attack import ATTACKS, Attack
from robeval.defenses.defense import Defense, uniquely_named
from robeval.defenses.stage import STAGES, ModuleStage, Stage
from robeval.errors import InputError, unknown_name
from robeval.models.network import BorrowedNetwork
from robeval.models.references import constructing
from robeval.plugins import Registry
from robeval.runs.catalog import NOTES, Table, flattened, read_entry
from robeval.settings import build

ALL_ATTACKS = "attack"


def load_defense(name: str | Path, overrides: Mapping[str, Any] | None = None) -> Defense:
    """A catalog defense or a TOML file, with settings changed as in `{"diffusion.t": 50}`."""
    title, tables = read_entry("defense", name)
    precision = tables.pop("precision", "float32")
    for key, table in tables.items():
        if not isinstance(table, dict):
            raise unknown_name(f"key in {title}:", key, [*NOTES, "precision"])
    for key, value in flattened(overrides or {}).items():
        stage, _, setting = key.partition(".")
        if key == "precision":
            precision = value
        elif stage not in tables:
            raise unknown_name("stage", stage, tables)
        elif not setting:
            raise InputError(f"'{key}' is a stage. Name one of its settings, as in {key}.clamp.")
        else:
            tables[stage][setting] = value
    stages = {stage: _stage(stage, table) for stage, table in tables.items()}
    return Defense(stages, name=title, precision=precision)


def load_attack(name: str | Path, overrides: Mapping[str, Any] | None = None) -> Attack:
    """A catalog attack or a TOML file, with settings changed as in `{"steps": 10}`."""
    title, table = read_entry("attack", name)
    for key, value in sorted(flattened(overrides or {}).items()):
        if key.startswith("gradient."):
            modes = table.get("gradient", "exact")
            modes = modes if isinstance(modes, dict) else {"default": modes}
            table["gradient"] = modes | {key.removeprefix("gradient."): value}
        else:
            table[key] = value
    attack = _built(ATTACKS, title, {"name": title} | table)
    if not isinstance(attack, Attack):
        raise InputError(f"The type of '{title}' is not a robeval attack. Choose pgd or null.")
    return attack


def load_entries(
    defense: str, attacks: Sequence[str], overrides: Mapping[str, Any]
) -> tuple[Defense, list[Attack]]:
    """Each override goes to a stage, to the attack that it names, or as `attack.KEY` to all."""
    remaining, loaded = flattened(overrides), []
    titles, tables = zip(*(read_entry("attack", attack) for attack in attacks), strict=True)
    for attack, title, table in zip(attacks, titles, tables, strict=True):
        common = {} if table.get("type") == "null" else _under(ALL_ATTACKS, remaining)
        loaded.append(load_attack(attack, common | _under(title, remaining)))
    prefixes = tuple(f"{owner}." for owner in (ALL_ATTACKS, *titles))
    remaining = {key: value for key, value in remaining.items() if not key.startswith(prefixes)}
    return load_defense(defense, remaining), loaded


def named_attacks(attacks: Sequence[Attack | str | Path]) -> dict[str, Attack]:
    loaded = [attack if isinstance(attack, Attack) else load_attack(attack) for attack in attacks]
    return uniquely_named((a.name or ATTACKS.name_of(type(a)), a) for a in loaded)


def _under(owner: str, overrides: Table) -> Table:
    prefix = f"{owner}."
    return {k.removeprefix(prefix): v for k, v in overrides.items() if k.startswith(prefix)}


def _stage(name: str, table: Table) -> Stage:
    if isinstance(built := _built(STAGES, name, table), Stage):
        return built
    arguments = {key: value for key, value in table.items() if key != "type"}
    return ModuleStage(model=BorrowedNetwork(built, table["type"]), arguments=arguments)


def _built(registry: Registry, name: str, table: Table) -> Any:
    settings = dict(table)
    if not isinstance(kind := settings.pop("type", None), str):
        raise InputError(f"'{name}' has no type. Add a line such as type = \"NAME\".")
    with constructing():
        return build(registry.find(kind), settings)
