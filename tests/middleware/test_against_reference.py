"""HER, RND, n-step and prioritised replay in one pipeline, against lists and loops that share no code with it."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from engine import ReplayBuffer, make_envs, task
from middleware import (
    HerRewardModel,
    RndRewardModel,
    StepCollector,
    data_pusher,
    her_data_enhancer,
    nstep_reward_enhancer,
    reward_estimator,
    trainer,
    update_loop,
)
from tests.helpers import Spy, config
from tests.middleware.sample.goal_line import EndingLine

GAMMA, ALPHA, BETA, WEIGHT, BATCH = 0.9, 0.7, 0.5, 0.3, 4


@dataclass
class Row:
    name: int
    episode: int
    position: int
    goal: int
    next_name: int
    next_position: int
    fell: bool
    timed_out: bool


class Wander(EndingLine):
    """Jumps about at random, may fall or time out, and keeps its own diary. Every observation has a unique name."""

    observation_space = type(EndingLine.observation_space)(
        {**EndingLine.observation_space, "name": EndingLine.observation_space["desired_goal"]}
    )

    def __init__(self, names):
        self.names, self.diary = names, []

    def observe(self):
        self.name, self.position = next(self.names), int(self.np_random.integers(5))
        values = {"achieved_goal": self.position, "desired_goal": self.goal, "name": self.name}
        return {key: np.float32([value]) for key, value in values.items()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal, self.episode = int(self.np_random.integers(8)), next(self.names)
        return self.observe(), {}

    def step(self, action):
        before = (self.name, self.episode, self.position, self.goal)
        observation = self.observe()
        fell, timed_out = self.np_random.random(2) < (0.05, 0.15)
        reached = self.position == self.goal
        self.diary.append(Row(*before, self.name, self.position, bool(fell) and not reached, bool(timed_out)))
        return observation, reached - 1.0, reached or fell, timed_out, {}


class Reference:
    def __init__(self, envs, size, nstep, strategy, rnd):
        self.envs, self.nstep, self.strategy, self.rnd = envs, nstep, strategy, rnd
        self.capacities = [len(range(index, size, len(envs))) for index in range(len(envs))]
        self.priorities, self.checked, self.relabelled = {}, 0, 0

    def stored(self):
        return [row for env, room in zip(self.envs, self.capacities, strict=True) for row in env.diary[-room:]]

    def after_push(self, ctx):
        top = max(self.priorities.values(), default=1.0)
        self.priorities = {row.name: self.priorities.get(row.name, top) for row in self.stored()}

    def before_estimate(self, ctx):
        """RND trains as soon as it has estimated, so take its weights now."""
        self.weights = {name: tensor.double().numpy() for name, tensor in self.rnd.networks.state_dict().items()}

    def bonus(self, row, goal):
        state = self.rnd.state_dict()
        seen = np.array([[r.next_position, r.goal, r.next_name] for env in self.envs for r in env.diary], float)
        features = (np.array([row.next_position, goal, row.next_name]) - seen.mean(0)) / np.sqrt(seen.var(0) + 1e-8)
        outputs = []
        for network in ("fixed", "predictor"):
            w0, b0, w1, b1 = (self.weights[f"{network}.layers.{i}.{p}"] for i in (0, 1) for p in ("weight", "bias"))
            outputs.append(w1 @ np.maximum(w0 @ features.clip(-5, 5) + b0, 0) + b1)
        return sum((outputs[0] - outputs[1]) ** 2) / np.sqrt(state["returns"]["variance"] + 1e-8)

    def expected(self, name, goal):
        start = next(row for row in self.stored() if row.name == name)
        episode = [row for row in self.stored() if row.episode == start.episode]
        later = episode[episode.index(start) :]
        sources = {"future": later, "final": episode[-1:], "episode": episode}[self.strategy]
        assert goal in [start.goal, *(row.next_position for row in sources)]
        self.relabelled += goal != start.goal
        rewards, env_reward = [], 0.0
        for row in later[: self.nstep]:
            reached = row.next_position == goal
            env_reward += GAMMA ** len(rewards) * (reached - 1)
            rewards.append(reached - 1 + WEIGHT * self.bonus(row, goal))
            if reached:
                break
        terminated = reached or row.fell
        odds = {name: priority**ALPHA for name, priority in self.priorities.items()}
        weights = {name: (len(odds) * mass / sum(odds.values())) ** -BETA for name, mass in odds.items()}
        return {
            "reward": sum(GAMMA**step * reward for step, reward in enumerate(rewards)),
            "env_reward": env_reward,
            "nstep_reward": rewards + [0] * (self.nstep - len(rewards)),
            "value_gamma": GAMMA ** len(rewards),
            "discount": 0 if terminated else GAMMA ** len(rewards),
            "terminated": float(terminated),
            "weight": weights[name] / max(weights.values()),
            "next": [row.next_name, row.next_position, goal],
        }

    def check(self, batch):
        """Compares a batch that the learner was given, and returns made-up errors for its rows."""
        names, goals = (batch.obs[key][:, 0].tolist() for key in ("name", "desired_goal"))
        batch["next"] = np.hstack([batch.next_obs[key] for key in ("name", "achieved_goal", "desired_goal")])
        for index, (name, goal) in enumerate(zip(names, goals, strict=True)):
            for column, value in self.expected(name, goal).items():
                assert batch[column][index].astype(float) == pytest.approx(value, rel=2e-3, abs=1e-3), column
        self.checked += 1
        errors = [(name * 7 + self.checked) % 5 - 2.5 for name in names]
        self.priorities.update({name: abs(error) + 1e-6 for name, error in zip(names, errors, strict=True)})
        return np.array(errors)


@settings(max_examples=60, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(
    seed=st.integers(0, 10_000),
    num_envs=st.integers(1, 3),
    size=st.integers(BATCH, 25),
    steps_per_env=st.integers(4, 9),
    nstep=st.integers(1, 4),
    strategy=st.sampled_from(["future", "final", "episode"]),
)
def test_the_learner_gets_what_the_reference_works_out(seed, num_envs, size, steps_per_env, nstep, strategy):
    learn = {"batch_size": BATCH, "updates_per_step": 2 / (steps_per_env * num_envs)}
    cfg = config(
        seed=seed,
        env={"num_envs": num_envs},
        policy={"nstep": nstep, "discount_factor": GAMMA, "collect.steps_per_env": steps_per_env, "learn": learn},
        replay={"size": size, "prioritized": True, "alpha": ALPHA, "beta": BETA},
        her={"strategy": strategy},
        reward_model={"type": "rnd", "weight": WEIGHT, "hidden_sizes": [8], "features": 3},
    )
    names, wanderers = iter(range(10**6)), []
    with task.start():
        envs = make_envs(cfg, env=lambda: wanderers.append(Wander(names)) or wanderers[-1])
        envs.reset()
        buffer_, rnd = ReplayBuffer(size), RndRewardModel(cfg, envs.observation_space)
        reference = Reference(wanderers, size, nstep, strategy, rnd)
        policy = Spy(error_of=reference.check)
        task.use(StepCollector(cfg, policy, envs))
        task.use(data_pusher(cfg, buffer_))
        task.use(reference.after_push)
        her = her_data_enhancer(cfg, buffer_, HerRewardModel(cfg, envs))
        enhancers = (reference.before_estimate, reward_estimator(cfg, rnd), nstep_reward_enhancer(cfg))
        task.use(update_loop(cfg, her, *enhancers, trainer(cfg, policy)))
        task.run(max_step=14)
        assert task.ctx.env_step > 2 * size  # the ring wrapped
    assert reference.checked == 28
    assert reference.relabelled > 20
