"""The task runner: context, stage declarations, roles, wiring and the run folder."""
