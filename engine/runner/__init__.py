"""The task runner: context, stage declarations, roles and wiring."""
