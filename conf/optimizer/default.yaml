# The library's own quasi-Newton descent, on all the data.
_target_: pacrl_torch.experiments.evaluation.fits.Schedule
optimizer: null
steps: 100
batch_size: null
