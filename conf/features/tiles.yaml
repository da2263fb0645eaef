_target_: pacrl_torch.experiments.features.tiles
tilings: 4
tiles: 8
low: null # null takes the simulator's box
high: null
