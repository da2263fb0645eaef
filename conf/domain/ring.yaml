# A noisy walk round a ring, with exact values.
_target_: pacrl_torch.domains.worlds.ring
size: 20
forward: 0.7
gamma: 0.9
reward_noise: 0.25
sample:
  trajectories: 2000
  length: 20
  rollouts: 1
