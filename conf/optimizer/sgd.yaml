_target_: torch.optim.SGD
lr: 0.001
momentum: 0.9
steps: 500
batch_size: null
