_target_: pacrl_torch.selection.regression.ridge.RandomFourier
size: 128
bandwidth: 0.5 # in standard deviations of the observations
penalty: null
