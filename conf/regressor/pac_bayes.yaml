# The posterior that evaluate fits, at gamma 0.
_target_: pacrl_torch.selection.regressors.PosteriorRegressor
