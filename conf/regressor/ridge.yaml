_target_: pacrl_torch.selection.regression.ridge.Ridge
penalty: null # null chooses it by generalised cross-validation
