_target_: pacrl_torch.experiments.features.one_hot
size: ???
