_target_: pacrl_torch.experiments.features.default
defer_to_prior: true # a saved prior brings its own features
