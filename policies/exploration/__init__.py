"""Algorithms that change how another explores: gSDE for SAC and PPO."""
