defaults: [default, _self_]

optimizer:
  _target_: torch.optim.LBFGS
  _partial_: true
  lr: 1.0
  line_search_fn: strong_wolfe
steps: 20
