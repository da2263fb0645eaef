# A surrogate of a seizing brain slice. The prior comes from stimulation at 1 Hz.
_target_: pacrl_torch.domains.epilepsy.EpilepsySurrogate
rate: 2 # pulses a second under the policy to evaluate
gamma: 0.8
sample:
  trajectories: 2000
  length: 10
  rollouts: 1 # from each first state; 2 is double sampling
