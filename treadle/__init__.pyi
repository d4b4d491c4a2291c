from .agent import Agent as Agent
from .agent import load as load
from .config import load_config as load_config
from .launching import run as run
from .training import Result as Result
from .training import train as train
