_target_: torch.optim.Adam
lr: 0.02
steps: 500
batch_size: null
