_target_: pacrl_torch.experiments.features.fourier
order: 3
low: null # null takes the simulator's box
high: null
