# Ridge on the candidates' values.
_target_: pacrl_torch.selection.regression.designs.ValueRidge
penalty: null
