"""Reward models of your own: a function, and a class that learns. Run: python examples/custom_reward_model.py

From this folder, the command line takes them too:

    treadle train ppo-cartpole reward_model.type=custom_reward_model:stay_centred reward_model.weight=0.5
    treadle train ppo-rnd-lock reward_model.type=custom_reward_model:VisitCounts
"""

import torch

import treadle


def stay_centred(batch):
    """A penalty for CartPole's distance from the middle. One number for each row is added to its reward."""
    return -batch.next_obs[:, 0].abs()


class VisitCounts:
    """A bonus for the positions of the lock that have seldom been reached."""

    def __init__(self, observation_space):
        self.visits = torch.zeros(observation_space.shape)

    def observe(self, trajectories):
        """Sees each fresh [T, envs] fragment once."""
        self.visits += trajectories.next_obs[trajectories.valid].sum(0)

    def estimate(self, batch):
        return batch.next_obs @ (1 + self.visits).rsqrt()

    def state_dict(self):
        return {"visits": self.visits.clone()}

    def load_state_dict(self, state):
        self.visits = state["visits"].clone()


def main():
    result = treadle.train("ppo-rnd-lock", "env.kwargs.length=12", "run.env_steps=30_000", reward_model=VisitCounts)
    print(f"Final return {result.eval_return:.2f}, saved in {result.run_dir}")


if __name__ == "__main__":
    main()
