_target_: pacrl_torch.selection.regression.mlp.MLP
width: 64
steps: 600
batch_size: 256
learning_rate: 0.003
