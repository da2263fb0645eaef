# The proved bound, descended on all the data.
defaults:
  - override /posterior@_global_.posterior: lambda

_target_: pacrl_torch.experiments.evaluation.fits.one_loss
loss:
  _target_: hydra.utils.get_class
  path: pacrl_torch.PACBayesLoss
horizon: null
