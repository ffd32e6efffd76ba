"""Building defenses and attacks from catalog entries, with overrides."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from robeval.attacks.attack import ATTACKS, Attack
from robeval.attacks.whole import FunctionAttack
from robeval.defenses.defense import Defense, uniquely_named
from robeval.defenses.stage import STAGES, ModuleStage, Stage
from robeval.errors import InputError, unknown_name
from robeval.gradients.choice import by_stage
from robeval.models.network import BorrowedNetwork
from robeval.models.references import constructing
from robeval.runs.catalog import NOTES, Table, entries, flattened, read_entry
from robeval.settings import build

ALL_ATTACKS = "attack"
# The setting that `TYPE:TEXT` gives.
_SCHEMES = {"torchattacks": "attack", "art": "attack", "foolbox": "attack", "transfer": "source"}
# These take no steps, so settings meant for every attack pass them by.
_IDLE = ("null", "transfer")

AttackReference = Attack | Callable[..., Any] | str | Path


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
    """A catalog attack, a TOML file or an attack type, with changes such as `{"steps": 10}`."""
    title, table = _attack_entry(name)
    changes = flattened(overrides or {})
    table |= without(changes, ["gradient"])
    scheme, _, argument = (kind := _type(title, table)).partition(":")
    settings: Table = {"name": title} | table
    if argument and scheme in _SCHEMES:
        kind, settings = scheme, settings | {_SCHEMES[scheme]: argument}
    factory = ATTACKS.find(kind)
    if not (isinstance(factory, type) and issubclass(factory, Attack)):
        factory, settings = FunctionAttack, settings | {"function": factory}
    if named := _under("gradient", changes):
        modes = settings.get("gradient", factory.default_gradient())
        settings["gradient"] = by_stage(modes) | named
    attack: Attack = _built(factory, settings)
    return attack


def attack_title(name: str | Path) -> str:
    return _attack_entry(name)[0]


def _attack_entry(name: str | Path) -> tuple[str, Table]:
    text, catalog = str(name), entries("attack")
    is_type = text.partition(":")[0] in _SCHEMES or (":" in text and not text.endswith(".toml"))
    if text in catalog or not (is_type or text in ATTACKS.names()):
        if not (Path(name).suffix or len(Path(name).parts) > 1 or text in catalog):
            raise unknown_name("attack", text, {*catalog, *ATTACKS.names()})
        return read_entry("attack", name)
    return (text if text.partition(":")[0] in _SCHEMES else text.rpartition(":")[2]), {"type": text}


def load_entries(
    defense: str, attacks: Sequence[str], overrides: Mapping[str, Any]
) -> tuple[Defense, list[Attack]]:
    """Each override goes to a stage, to the attack that it names, or as `attack.KEY` to all."""
    loaded = load_attacks(attacks, overrides := flattened(overrides))
    owners = [ALL_ATTACKS, *map(attack_title, attacks)] if attacks else []
    return load_defense(defense, without(overrides, owners)), loaded


def load_attacks(attacks: Sequence[str], overrides: Table) -> list[Attack]:
    loaded = []
    for attack in attacks:
        title, table = _attack_entry(attack)
        idle = str(table.get("type")).partition(":")[0] in _IDLE
        common = {} if idle else _under(ALL_ATTACKS, overrides)
        loaded.append(load_attack(attack, common | _under(title, overrides)))
    return loaded


def named_attacks(attacks: Sequence[AttackReference]) -> dict[str, Attack]:
    return uniquely_named((a.name or ATTACKS.name_of(type(a)), a) for a in map(_attack, attacks))


def _attack(attack: AttackReference) -> Attack:
    if isinstance(attack, Attack):
        return attack
    if isinstance(attack, str | Path):
        return load_attack(attack)
    if not inspect.isfunction(attack):
        raise InputError(f"The attack is {attack!r}. Give a name, a file, an Attack or a function.")
    return FunctionAttack(function=attack, name=ATTACKS.name_of(attack).rpartition(".")[2])


def _under(owner: str, overrides: Table) -> Table:
    prefix = f"{owner}."
    return {k.removeprefix(prefix): v for k, v in overrides.items() if k.startswith(prefix)}


def without(overrides: Table, owners: Iterable[str]) -> Table:
    prefixes = tuple(f"{owner}." for owner in owners)
    return {key: value for key, value in overrides.items() if not key.startswith(prefixes)}


def _stage(name: str, table: Table) -> Stage:
    kind = _type(name, table)
    if isinstance(built := _built(STAGES.find(kind), table), Stage):
        return built
    return ModuleStage(model=BorrowedNetwork(built, kind), arguments=table)


def _type(name: str, table: Table) -> str:
    """Taken out of the table, which then holds only settings."""
    if not isinstance(kind := table.pop("type", None), str):
        raise InputError(f"'{name}' has no type. Add a line such as type = \"NAME\".")
    return kind


def _built(factory: Callable[..., Any], settings: Table) -> Any:
    with constructing():
        return build(factory, settings)
