"""`treadle collect`: trained agents' episodes as a dataset."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from engine import Envs
from engine.checkpoint.run_folder import locate, saved_config
from engine.config.schema import EngineSettings
from engine.datasets.writing import add_episodes, destination, new_storage
from engine.envs.spaces import are_same
from engine.errors import ConfigError
from engine.notices import log
from engine.seeding import derive_seed
from middleware.collect.recording import Behaviour, recorded
from middleware.collect.rollout import Episode
from treadle.config.agents import has_agents
from treadle.inference.saved import playing


def collect(
    runs: Sequence[Path],
    episodes: int,
    *,
    out: Path | None = None,
    dataset_id: str | None = None,
    seed: int = 0,
    sample: bool = False,
    random_shares: Sequence[float] = (0.0,),
    best: bool = False,
    env: str | None = None,
    trust: bool = False,
) -> dict[str, Any]:
    """Record `episodes` episodes of each run, at each share of random actions."""
    if not all(0 <= share <= 1 for share in random_shares):
        raise ConfigError(f"--random is a share, from 0 to 1 (got {', '.join(map(str, random_shares))}).")
    changes = {"env.id": env, "eval.episodes": episodes}
    played: list[Episode] = []
    with ExitStack() as stack:
        for run in runs:
            if has_agents(saved_config(locate(run)[0])):
                raise ConfigError(
                    f"{run} has several agents (env.type=pettingzoo), and a dataset holds one's episodes."
                )
        with playing(runs[0], best, trust, changes) as first:
            folder, dataset_id = destination(out, dataset_id, EngineSettings.of(first.cfg).run.name)
            description = f"{episodes} episodes of each run, with shares {list(random_shares)} of random actions"
            metadata = {"dataset_id": dataset_id, "algorithm_name": type(first.policy).__name__}
            storage = stack.enter_context(new_storage(folder, first.envs, description=description, **metadata))
        for run in runs[1:]:  # before any time is spent
            with playing(run, best, trust, changes) as other:
                _check_same_spaces(storage, other.envs, run)
        for index, (run, share) in enumerate(product(runs, random_shares)):
            own_seed = derive_seed(seed, "collect", index)  # or the data would hold the evaluation's first states
            with playing(run, best, trust, {**changes, "seed": own_seed}) as opened:
                settings = EngineSettings.of(opened.cfg).eval
                explore, longest = sample or not settings.deterministic, settings.max_episode_steps
                behaviour = Behaviour(opened.policy, opened.envs, explore, share, own_seed)
                add_episodes(storage, recorded(behaviour, opened.envs, episodes, longest, played))
            log.info(f"{run}, {share:.0%} random: mean return {fmean(e.reward for e in played[-episodes:]):.4g}")
    return {
        "dataset_id": dataset_id,
        "path": str(folder),
        "episodes": len(played),
        "steps": sum(episode.length for episode in played),
        "mean_return": fmean(episode.reward for episode in played),
    }


def _check_same_spaces(storage: Any, envs: Envs, run: Path) -> None:
    for name in ("observation_space", "action_space"):
        own, first = getattr(envs, name), getattr(storage, name)
        if not are_same(own, first):
            raise ConfigError(f"{run} has the {name} {own}, and the first run has {first}. Collect them apart.")
