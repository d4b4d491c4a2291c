"""The rows of the manual's results table: what is trained, and the score that it is held against."""

import shlex
from pathlib import Path
from typing import NamedTuple

ZOO, CLEANRL, SIMBA, MINATAR = "RL Zoo", "CleanRL", "SimBa", "MinAtar"
CURVES = Path(__file__).with_name("curves")  # a file for each row, with a line for each seed
FIRST_SEED = 9000  # no preset is tuned on these
QUICK = 10  # seeds, for a preset that trains in under a minute


class Row(NamedTuple):
    command: str  # what follows `treadle train`
    mark: float  # that the mean should reach, and with QUICK seeds each one
    published: float | None = None
    source: str = ""
    seeds: int = 3
    episodes: int = 100

    @property
    def arguments(self):
        return shlex.split(self.command)


# Pendulum's starting angles alone move a mean of 100 episodes by 9.
PENDULUM = {"mark": -170, "seeds": QUICK, "episodes": 1000}
PLAIN_SAC = "simba-dmc policy.type=sac policy.learn.updates_per_step=2"  # the published settings
UNTIL_19 = "eval.every=1e5 eval.episodes=4 eval.stop_value=19"
PPO_PONG = f"ppo-atari run.env_steps=2.4e6 policy.learn.learning_rate=5e-4 {UNTIL_19}"
ROWS = {
    "ppo-cartpole": Row("ppo-cartpole", 475, 500, ZOO, QUICK),
    "dqn-cartpole": Row("dqn-cartpole", 475, 500, ZOO, QUICK),
    "pqn-cartpole": Row("pqn", 490, 495, CLEANRL, QUICK),
    "pqn-cartpole-tensor": Row("pqn env.type=tensor", 490, 495, CLEANRL, QUICK),
    "dqn-acrobot": Row("dqn-acrobot", -85, -77, ZOO),
    "pqn-acrobot": Row("pqn env.id=Acrobot-v1", -100, -95.6, CLEANRL, QUICK),
    "pqn-acrobot-tensor": Row("pqn env.id=Acrobot-v1 env.type=tensor", -100, -95.6, CLEANRL, QUICK),
    "sac-pendulum": Row("sac-pendulum", published=-157, source=ZOO, **PENDULUM),
    "tqc-pendulum": Row("tqc-pendulum", published=-151, source=ZOO, **PENDULUM),
    "crossq-pendulum": Row("crossq-pendulum", **PENDULUM),
    "droq-pendulum": Row("droq-pendulum", **PENDULUM),
    "sac-mountaincar": Row("sac-mountaincar", 93, 94.7, ZOO, QUICK),
    "sac-gsde": Row("sac-gsde", 93, 94.7, ZOO, QUICK),
    "ppo-gsde": Row("ppo-gsde", 93, seeds=QUICK),
    "ppo-lunarlander": Row("ppo-lunarlander", 200, 242, ZOO, QUICK),
    "ppo-hopper": Row("ppo-hopper", 2_410, 2_410, ZOO),
    "ppo-halfcheetah": Row("ppo-halfcheetah", 5_819, 5_819, ZOO),
    "sac-walker-walk": Row("sac-dmc", 791, 879, SIMBA, episodes=20),
    "sac-cheetah-run": Row("sac-dmc env.id=CheetahRun-v1", 444, 493, SIMBA, episodes=20),
    "td7-walker-walk": Row("td7-dmc", 870, 967, SIMBA, episodes=20),
    "td7-cheetah-run": Row("td7-dmc env.id=CheetahRun-v1", 700, 778, SIMBA, episodes=20),
    "simba-walker-walk": Row("simba-dmc", 810, 900, SIMBA, seeds=1, episodes=20),
    "plain-sac-walker-walk": Row(PLAIN_SAC, 307, 341, SIMBA, seeds=1, episodes=20),
    "dqn-breakout": Row("dqn-minatar", 9, 9, MINATAR),
    "dqn-freeway": Row("dqn-minatar env.id=MinAtar/Freeway-v0", 48, 48, MINATAR, episodes=10),
    "pqn-breakout": Row("pqn-minatar", 9, seeds=QUICK),
    "pqn-freeway": Row("pqn-minatar env.id=MinAtar/Freeway-v0", 48, seeds=QUICK, episodes=10),
    "pqn-pong": Row(f"pqn-atari run.env_steps=3e6 {UNTIL_19}", 18, 18, CLEANRL, seeds=1, episodes=30),
    "ppo-pong": Row(PPO_PONG, 18, 18, CLEANRL, seeds=1, episodes=30),
}
