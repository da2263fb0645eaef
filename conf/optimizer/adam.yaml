defaults: [default, _self_]

optimizer:
  _target_: torch.optim.Adam
  _partial_: true
  lr: 0.02
steps: 500
