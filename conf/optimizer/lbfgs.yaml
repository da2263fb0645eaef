_target_: torch.optim.LBFGS
lr: 1.0
line_search_fn: strong_wolfe
steps: 20
batch_size: null
