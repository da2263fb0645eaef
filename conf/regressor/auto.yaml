# The best of the fast regressors on held-out error.
_target_: pacrl_torch.selection.regression.automatic.Automatic
