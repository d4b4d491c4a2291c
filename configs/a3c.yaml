# A3C with an LSTM, for Discrete or Box actions
run:
  collectors: 2
policy:
  type: a3c
  model:
    memory: lstm
