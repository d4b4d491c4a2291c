"""Policy gradients on fresh data: PG, PPO, A2C, A3C, IMPALA and APPO."""
