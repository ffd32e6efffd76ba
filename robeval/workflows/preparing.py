"""From a spec to a job that is ready to run."""

from robeval.data.references import load_data
from robeval.hardware import Plan, usable_device
from robeval.models.classifier import load_classifier
from robeval.runs.certification import Certification
from robeval.runs.job import Job, Subject
from robeval.runs.loading import load_entries, named_attacks
from robeval.runs.run import Run
from robeval.runs.spec import CertifySpec, RunSpec

Spec = RunSpec | CertifySpec


def prepare(spec: Spec, plan: Plan | None = None) -> Job:
    if spec.slurm is not None:
        # Here it is only checked; the device is for the compute nodes.
        spec = spec.replace(device="cpu")
    threat = spec.threat() if isinstance(spec, RunSpec) else None
    device = usable_device(plan.device if plan else spec.device)
    dataset = load_data(spec.data, spec.image_size)
    defense, attacks = load_entries(spec.defense, getattr(spec, "attacks", []), spec.set)
    subject = Subject(load_classifier(spec.classifier).to(device), defense.to(device), dataset)
    plan = plan or spec.plan(spec.sharers())
    job: Job
    if isinstance(spec, CertifySpec):
        job = Certification(subject, spec, spec, plan)
    else:
        assert threat is not None
        job = Run(subject, threat, named_attacks(attacks), spec, spec, plan)
    job.manifest.request, job.manifest.command = spec.request(), spec.command()
    return job
