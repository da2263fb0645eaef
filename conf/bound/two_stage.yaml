# pacrl_torch.evaluate: the plug-in loss on one half of the data, the proved bound on the other.
_target_: pacrl_torch.experiments.evaluation.fits.two_stage
horizon: null # steps in a target; null chooses from the data that is not certified
claims: null # [value_error, policy_value] by default; also visited_error and bellman_residual
forgetting_time: null # declare it to certify one long trajectory
