# A3C with an LSTM, for Discrete or Box actions
policy:
  type: a3c
  model:
    memory: lstm
