from .adapting import AdaptingAgent as AdaptingAgent
from .agent import Agent as Agent
from .bandit import Bandit as Bandit
from .config import load_config as load_config
from .launching import run as run
from .saved import load as load
from .training import Result as Result
from .training import train as train
