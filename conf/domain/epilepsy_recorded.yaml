# A nearest-neighbour model on recordings that are not distributed with this package.
_target_: pacrl_torch.domains.epilepsy_recorded.RecordedEpilepsy
recordings: null # their folder
rate: 2
gamma: 0.8
sample:
  trajectories: 2000
  length: 10
  rollouts: 1
