# The plain policy gradient, for Discrete or Box actions
policy:
  type: pg
