from .config.load import load_config as load_config
from .inference.adapting import AdaptingAgent as AdaptingAgent
from .inference.agent import Agent as Agent
from .inference.bandit import Bandit as Bandit
from .inference.saved import load as load
from .launching import run as run
from .training import Result as Result
from .training import train as train
