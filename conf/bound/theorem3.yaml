# Theorem 3 of Fard, Pineau and Szepesvári, as printed.
defaults:
  - override /posterior@_global_.posterior: lambda

_target_: pacrl_torch.experiments.evaluation.fits.one_loss
loss:
  _target_: hydra.utils.get_class
  path: pacrl_torch.Theorem3Loss
horizon: null
