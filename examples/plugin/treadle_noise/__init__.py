from pathlib import Path

NOISY_CARTPOLE = Path(__file__).with_name("noisy-cartpole.yaml")
