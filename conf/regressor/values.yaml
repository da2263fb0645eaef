# Ridge on the candidates' values.
_target_: pacrl_torch.regression.designs.ValueRidge
penalty: null
