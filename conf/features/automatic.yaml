_target_: pacrl_torch.experiments.features.automatic
