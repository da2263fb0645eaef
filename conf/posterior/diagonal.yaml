_target_: pacrl_torch.experiments.evaluation.fits.gaussian_family
covariance: diagonal
