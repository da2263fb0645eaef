# Ridge on the candidates' values.
_target_: pacrl_torch.selection.regression.ridge.ValueRidge
penalty: null
