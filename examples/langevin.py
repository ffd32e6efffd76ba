"""A sampler of your own. Run it with: robeval run --defense examples/langevin.toml"""

import robeval


@robeval.register_stage("langevin")
class Langevin(robeval.Diffusion):
    """Annealed Langevin dynamics. `model`, `t` and the forward jump come from `Diffusion`."""

    rate: float = 0.2

    def step(self, state, context, level, noise):
        (v,) = state
        spread = (1 - self.model.schedule.alpha_bar(level)) ** 0.5
        score, size = -self.model(v, level) / spread, self.rate * spread**2
        return (v + size * score + size**0.5 * noise.normal(v),)


def deviation(step):
    """A per-step loss: --set attack.step_loss=examples/langevin.py:deviation"""
    forward_sample = step.sampler.noised(step.context, step.level, step.start_noise)
    return (step.state[0] - forward_sample).square().mean((1, 2, 3))
