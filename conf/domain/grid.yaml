# A slippery square with random hills of reward, with exact values.
_target_: pacrl_torch.domains.worlds.grid
side: 10
slip: 0.2
goals: 0 # cells that terminate
seed: 0 # of the world, not of the sample
gamma: 0.9
reward_noise: 0.25
sample:
  trajectories: 2000
  length: 20
  rollouts: 1
