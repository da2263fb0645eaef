_target_: pacrl_torch.experiments.features.radial
per_axis: 4
low: null # null takes the simulator's box
high: null
