"""A run: attacks on a defended classifier, divided into work units."""

import json
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from robeval.attacks.attack import Attack, Null
from robeval.cost import Workload
from robeval.errors import InputError
from robeval.evaluation.diagnostics import called_for
from robeval.evaluation.findings import FALLBACKS, fallback_attack, foreseen_fallbacks
from robeval.gradients.system import System
from robeval.hardware import Plan
from robeval.runs.checks import BUDGET_SHARE, Checks
from robeval.runs.estimate import Part
from robeval.runs.job import Job, Subject, Unit
from robeval.runs.manifest import Manifest, in_units
from robeval.runs.results import Results
from robeval.runs.rows import CLEAN, CLEAN_LARGE, attack_row, checks_file, unit_file
from robeval.runs.spec import Protocol, Resources
from robeval.runs.summary import summarise
from robeval.runs.worker import Worker
from robeval.threat import Threat


class Run(Job):
    kind = "run"

    def __init__(
        self,
        subject: Subject,
        threat: Threat,
        attacks: dict[str, Attack],
        protocol: Protocol,
        resources: Resources,
        plan: Plan,
    ) -> None:
        self.threat, self.protocol = threat, protocol
        self.large_ids = subject.dataset.choose(
            subject.dataset.fair_subset(), protocol.clean_n or 0
        )
        super().__init__(subject, protocol, resources, plan)
        system, real = self.system, self.system.real
        if "known-noise" in protocol.extra and not all(t.replayable for t in real.traits.values()):
            raise InputError(
                "The defense draws from a generator of its own, so its noise cannot be known. "
                "Use torch's global generator, or leave out known-noise."
            )
        if not attacks:
            raise InputError("There is no attack. For the clean accuracy alone, give 'null'.")
        for attack in attacks.values():
            attack.check(system, threat, self.dataset, self.ids)
        self.attacks = dict(attacks)
        self._first = next(
            (a for a in attacks.values() if a.knowledge(system) == "white-box"), None
        )
        spec = {
            **{key: getattr(protocol, key) for key in ("draws", "selection_draws", "clean_n")},
            "extra": sorted(set(protocol.extra)),
            "thorough": protocol.thorough,
            "threat": {"norm": threat.norm, "eps": threat.eps},
            "attacks": [],
        }
        self.describe(spec, real.batching.unit_size)
        for name, attack in attacks.items():
            self._list(name, attack)
        if self._first:
            self._fall_back(foreseen_fallbacks(system, self._first))

    def _list(self, name: str, attack: Attack) -> None:
        self.attacks[name] = attack
        self.manifest.spec["attacks"].append(
            json.loads(json.dumps(attack.identity() | {"name": name}))
        )
        self.manifest.knowledge[name] = attack.knowledge(self.system)

    def _fall_back(self, names: Iterable[str], stored: bool = False) -> bool:
        """Whether any was added. One is not needed beside a user's attack of the same kind."""
        before = len(self.attacks)
        for name in names if self.protocol.fallback or stored else []:
            if self._first and name not in self.attacks:
                attack = fallback_attack(name, self.system, self._first)
                kind = attack.knowledge(self.system)
                if stored or kind == "white-box" or kind not in self.manifest.knowledge.values():
                    self._list(name, attack)
        return len(self.attacks) > before

    def adopt(self, stored: Manifest) -> None:
        self._fall_back((name for name in stored.knowledge if name in FALLBACKS), stored=True)

    def follow_up(self) -> bool:
        report = summarise(Results(self.store, self.manifest))
        return report.robust.accuracy > 0 and self._fall_back(called_for(report.diagnostics))

    def prepare(self) -> None:
        self.system = System(self.defense, self.classifier, self.example, self.plan)
        self.system.see_through_squashing()

    def checked_ids(self, ids: Tensor) -> Tensor:
        return torch.cat([ids, self.large_ids])

    def _verdict(self) -> Workload:
        return self.system.real.workload(self.protocol.selection_draws + self.protocol.draws)

    def units(self) -> list[Unit]:
        worker = Worker(self, self.threat, self.protocol)
        spec, work = self.manifest.spec, self.system.work
        verdict, single = work(self._verdict()), work(self.system.real.workload(1))
        attacks = {row["name"]: self.attacks[row["name"]] for row in spec["attacks"]}
        costs = {name: work(attack.workload(self.system)) for name, attack in attacks.items()}
        units = []
        for index, ids in enumerate(self.manifest.units):
            count = len(ids)
            units.append(
                Unit(unit_file(CLEAN, index), index, count * verdict, partial(worker.clean, ids))
            )
            for position, (name, attack) in enumerate(attacks.items()):
                file = unit_file(attack_row(position), index)
                do = partial(worker.attack, name, attack, index, ids)
                units.append(Unit(file, index, count * (costs[name] + verdict), do))
                if "8-bit" in spec["extra"]:
                    row, do = attack_row(position, "8-bit"), partial(worker.rounded, file, ids)
                    units.append(Unit(unit_file(row, index), index, count * verdict, do, [file]))
                if "known-noise" in spec["extra"]:
                    row = attack_row(position, "known-noise")
                    do = partial(worker.attack_known_noise, name, attack, ids)
                    cost = costs[name] / attack.draws + 2 * single
                    units.append(Unit(unit_file(row, index), index, count * cost, do))
        for index, ids in enumerate(in_units(self.large_ids.tolist(), self.manifest.unit_size)):
            do = partial(worker.clean_large, ids)
            units.append(Unit(unit_file(CLEAN_LARGE, index), index, len(ids) * single, do))
        checks, files = Checks(worker, attacks), [unit.file for unit in units]
        share = BUDGET_SHARE * sum(unit.work for unit in units)
        return [*units, Unit(checks_file(spec), None, share, checks.run, files)]

    def parts(self) -> list[Part]:
        protocol, system, n = self.protocol, self.system, len(self.ids)
        parts = [
            Part(
                name, attack.workload(system) * n, attack.draws, attack.view(system), attack.length
            )
            for name, attack in self.attacks.items()
        ]
        if "known-noise" in protocol.extra:
            parts += [
                part._replace(
                    name=f"{part.name}, known noise",
                    workload=part.workload * (1 / part.draws),
                    draws=1,
                )
                for part in parts
            ]
        moved = sum(type(attack) is not Null for attack in self.attacks.values())
        verdicts = 1 + moved + len(self.attacks) * ("8-bit" in protocol.extra)
        workload = self._verdict() * (n * verdicts) + system.real.workload(1) * len(self.large_ids)
        judging = Part("selection and verdict", workload, protocol.draws, system.real)
        parts.append(judging._replace(stored_images=n * verdicts))
        return [*parts, *Checks(Worker(self, self.threat, protocol), self.attacks).parts(parts)]
